# A host remembers the checksum of what it was given, since two builds may share a version.
- name: Find the package or the bundle
  ansible.builtin.set_fact:
    archives: "{{ query('fileglob', dist ~ '/' ~ pattern) }}"
    sought: "{{ dist }}/{{ pattern }}"
    stamp: "{{ '/opt' if bundled else '/usr/lib' }}/{{ program }}/deployed"
  vars:
    dist: "{{ mecfl_dist | default(playbook_dir ~ '/../../dist') }}"
    bundled: "{{ program == 'edge-agent' and mecfl_bundle is defined }}"
    arch: "{{ {'aarch64': 'arm64', 'x86_64': 'amd64'}[ansible_facts.architecture] | default('32-bit') }}"
    python: "{{ ansible_facts.python.version.major }}.{{ ansible_facts.python.version.minor }}"
    pattern: "{{ program }}_*{{ '_' ~ mecfl_bundle ~ '.tar' if bundled else '+py' ~ python ~ '_' ~ arch ~ '.deb' }}"

- name: Check that there is exactly one
  ansible.builtin.assert:
    that: archives | length == 1
    fail_msg: >-
      {{ archives | length }} files match {{ sought }}; leave one there, from `make deb`, or set
      mecfl_bundle and use `make bundle`
    quiet: true

- name: Take its checksum
  ansible.builtin.stat: { path: "{{ archives[0] }}", follow: true }
  delegate_to: localhost
  become: false
  register: archive

- name: Read the checksum of what is installed
  ansible.builtin.slurp: { src: "{{ stamp }}" }
  register: deployed
  failed_when: false

- name: Install or upgrade
  when: deployed.content | default('') | b64decode != archive.stat.checksum
  block:
    - name: Make a folder for the upload
      ansible.builtin.file: { path: /var/cache/mecfl, state: directory, mode: "755" }

    - name: Upload
      ansible.builtin.copy: { src: "{{ archives[0] }}", dest: /var/cache/mecfl/, mode: "644" }

    - name: Install
      ansible.builtin.shell:
        chdir: /var/cache/mecfl
        cmd: "{{ by_apt if archives[0].endswith('.deb') else by_installer }}"
      environment: { DEBIAN_FRONTEND: noninteractive }
      vars:
        file: "{{ archives[0] | basename | quote }}"
        by_apt: >-
          apt-get install --yes --reinstall --allow-downgrades --no-install-recommends
          -o Dpkg::Options::=--force-confold -o DPkg::Lock::Timeout=300 ./{{ file }}
        by_installer: tar -xf {{ file }} && sh edge-agent/install.sh

    - name: Remember it
      ansible.builtin.copy: { content: "{{ archive.stat.checksum }}", dest: "{{ stamp }}", mode: "644" }
  always:
    - name: Delete the upload
      ansible.builtin.file: { path: /var/cache/mecfl, state: absent }
