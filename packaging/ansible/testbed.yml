# Installs what `make deb` and `make bundle` left in dist/ (or in mecfl_dist), and enrols each host.
# No host needs the internet. Running it again upgrades, or changes nothing.
- name: Set up the servers
  hosts: servers
  become: true
  gather_subset: [min]
  vars:
    program: mec-server
    ansible_pipelining: true # so that no task, and so no token, is written to a host's disk
  tasks:
    - name: Install mec-server
      ansible.builtin.import_tasks: install.yml

    - name: Start mec-server
      ansible.builtin.systemd: { name: mec-server, state: started, enabled: true }

    - name: See whether this server has a federation of its own
      ansible.builtin.stat: { path: /var/lib/mec-server/root.json, get_checksum: false }
      register: root_key

    - name: Make it a peer of the first
      ansible.builtin.import_tasks: join.yml
      when: inventory_hostname != groups.servers[0] and root_key.stat.exists
      vars:
        token_options: [--role=server]
        join_options: "{{ mecfl_servers | default([]) | map('regex_replace', '^', '--peer=') | list }}"

- name: Set up the boards
  hosts: boards
  become: true
  gather_subset: [min]
  vars:
    program: edge-agent
    ansible_pipelining: true
    wanted:
      data: "{{ mecfl_data }}"
      label: "{{ mecfl_label | default('') | string }}"
      drop: "{{ mecfl_drop | default([]) | map('string') | list }}"
      categorical: "{{ mecfl_categorical | default([]) | map('string') | list }}"
  tasks:
    - name: Install edge-agent
      ansible.builtin.import_tasks: install.yml

    - name: Read what the board was told when it joined
      ansible.builtin.slurp: { src: /var/lib/edge-agent/settings.json }
      register: settings
      failed_when: false

    - name: Enrol the board, or change its data
      ansible.builtin.import_tasks: join.yml
      when: >-
        [told.data | default(''), told.label | default('', true), told.drop | default([]), told.categorical | default([])]
        != [wanted.data, wanted.label, wanted.drop, wanted.categorical]
        or (mecfl_servers is defined and told.servers != mecfl_servers)
      vars:
        told: "{{ settings.content | b64decode | from_json if 'content' in settings else {} }}"
        token_options: ["--cluster={{ mecfl_cluster | default('') }}"]
        join_options: >-
          {{ ['--data=' ~ wanted.data, '--name=' ~ mecfl_name | default(inventory_hostname)]
             + (['--label=' ~ wanted.label] if wanted.label else [])
             + wanted.drop | map('regex_replace', '^', '--drop=') | list
             + wanted.categorical | map('regex_replace', '^', '--categorical=') | list
             + mecfl_servers | default([]) | map('regex_replace', '^', '--server=') | list }}

    - name: Start edge-agent
      ansible.builtin.systemd: { name: edge-agent, state: started, enabled: true }
