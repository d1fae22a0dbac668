# An Ansible playbook that holds a host to what gpunode's refresh checks.
- hosts: all
  become: true
  gather_facts: false
  strategy: free
  vars:
    wanted: "{{ (lookup('file', lookup('env', 'WANTED')) | from_json)[inventory_hostname] }}"
  tasks:
    - user: {name: gpunode, groups: [video, render], append: true, create_home: false}
    - file: {path: "{{ wanted.home }}", state: directory, owner: gpunode}
    - file: {path: "{{ item }}", state: file}
      loop: "{{ wanted.present }}"
    - copy: {src: "{{ item.value }}", dest: "{{ item.key }}"}
      loop: "{{ wanted.files | dict2items }}"
    - systemd_service: {name: "{{ item }}", state: started, enabled: true}
      loop: "{{ wanted.units }}"
    - shell: "{{ wanted.probe }}"
      register: probe
      changed_when: false
      failed_when: probe.stdout != "401200"
