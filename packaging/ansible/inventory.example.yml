# ansible-playbook -i inventory.yml packaging/ansible/testbed.yml
servers: # The first holds the root key. Any others become its peers.
  hosts:
    gateway.local:

boards:
  vars:
    ansible_user: pi
    mecfl_data: /srv/readings.csv # on the board
    mecfl_label: Occupancy
    # Also: mecfl_cluster, mecfl_name, and the lists mecfl_drop, mecfl_categorical, mecfl_servers.
  hosts:
    kitchen.local:
    hall.local:
    orin.local:
      ansible_user: nvidia
      mecfl_bundle: jetpack6 # from `make bundle BOARD=jetpack6`, in place of the Debian package
