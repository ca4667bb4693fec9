# Each host gets its own token, good for one use and a quarter of an hour. It travels on standard
# input, which no process list shows, and no_log keeps it out of Ansible's output and the journals.
- name: Get a token from the first server
  ansible.builtin.command:
    argv: "{{ ['mecfl', 'token', '--hours=0.25'] + token_options }}"
  delegate_to: "{{ groups.servers[0] }}"
  register: token
  failed_when: false
  no_log: true

- name: Join
  ansible.builtin.command:
    argv: "{{ [program, 'join', '-'] + join_options }}"
    stdin: "{{ token.stdout }}"
  when: token.rc | default(1) == 0
  register: joined
  failed_when: false
  no_log: true

- name: Say why joining failed
  ansible.builtin.fail:
    msg: "{{ token.stderr | default('') }}{{ joined.stderr | default('') }}"
  when: joined.rc | default(1) != 0 and not ansible_check_mode
