# shellcheck shell=sh disable=SC2154
# The container's command. The variables and `stop` are set above these lines.
umask 022
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
export DEBIAN_FRONTEND=noninteractive
trap exit TERM INT

# The container's variables hold keys, which no service may inherit.
clean() { env -i PATH="$PATH" HOME=/root LANG=C.UTF-8 "$@"; }
signed() { sh "$here/signed" "$@"; }
rest() { sleep "$1" & wait $!; }

# ours ARCHIVE COMMAND
ours() {
    main='import sys; sys.path.insert(0, sys.argv.pop(1))
from gpunode.node.lasting.commands import main; main()'
    clean "$(command -v /usr/bin/python3 || command -v python3)" -I -X utf8 -c "$main" "$@"
}

# Nobody can log in meanwhile, so whoever has started it gives up too, even if `stop` is refused.
give_up() {
    echo "gpunode: $1, so this machine stops itself"
    while :; do stop; rest 10; done
}

keeps_others_out() {
    [ "$(stat -c %u:%a "$1")" = 0:700 ] &&
        ! setpriv --reuid=65534 --regid=65534 --clear-groups ls "$1" >/dev/null 2>&1
}

set_up_mount() {
    mountpoint -q "$mount" || return
    (umask 077; mkdir -p "$here" "$node") && mkdir -p "$mount/models" || return
    chmod +t "$mount" 2>/dev/null # or any user could move our folder away
    keeps_others_out "${node%/*}" && is_private=true || is_private=false
    for other in "$node"/machine-*; do
        [ "$other" = "$machine" ] || rm -rf "$other"
    done
    printf '%s\n' "$seal" >"$here/key"
    printf 'here=%s machine=%s\n%s' "$here" "$machine" "$signed_script" >"$here/signed"
    printf '{"path": "%s", "node": "%s", "machine": "%s", "is_private": %s, "disk": "%s"}' \
        "$mount" "$node" "$machine" "$is_private" "$(cat /proc/sys/kernel/random/uuid)" \
        >"$here/settings.json"
}

restore_packages() {
    # No package may start a server of its own.
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
    mkdir -p "$here/packages" /etc/ssh
    for kind in rsa ecdsa ed25519; do # so that sshd's package spends no time on keys
        touch /etc/ssh/ssh_host_${kind}_key
    done
    for file in "$machine"/packages/*.deb; do
        signed get "$file" "$here/packages/${file##*/}"
    done
    set -- "$here"/packages/*.deb
    # Flushing is slow, and this disk outlasts nothing. dpkg alone cannot order the packages.
    [ ! -e "$1" ] ||
        apt-get -qq -o DPkg::Options::=--force-unsafe-io -o APT::Sandbox::User=root install \
            --no-install-recommends --allow-downgrades "$@" || dpkg -i "$@" || dpkg -i "$@"
    rm -rf "$here/packages"
    printf 'DPkg::%s { "sh %s %s"; };\n' Pre-Install-Pkgs "$here/signed" add_packages \
        Post-Invoke "$here/signed" drop_packages >/etc/apt/apt.conf.d/99gpunode
}

add_what_the_image_lacks() {
    set --
    command -v sshd >/dev/null || set -- openssh-server
    command -v openssl >/dev/null || set -- "$@" openssl
    python3 -c 'import json, ssl' 2>/dev/null || set -- "$@" python3
    [ -s /etc/ssl/certs/ca-certificates.crt ] || set -- "$@" ca-certificates
    [ $# != 0 ] || return 0
    for pause in 0 5 15; do
        rest $pause
        apt-get -qq update
        apt-get -qq install --no-install-recommends "$@" >/dev/null && return
    done
}

has_its_gpus() {
    for pause in 0 1 3; do
        rest $pause
        found=$(timeout 60 nvidia-smi --query-gpu=uuid --format=csv,noheader | grep -c GPU-)
        [ "$found" -ge "$gpus" ] && return
    done
}

# On the mount it has a passphrase. No other user has a process yet that could see this command.
restore_host_key() {
    key=/etc/ssh/ssh_host_ed25519_key
    rm -f /etc/ssh/ssh_host_*
    if ! signed get "$node/host-key" $key; then
        ssh-keygen -q -t ed25519 -a 1 -C '' -N "$seal" -f $key || return
        signed put $key "$node/host-key" || return
    fi
    chmod 600 $key
    ssh-keygen -q -p -P "$seal" -N '' -f $key >/dev/null && ssh-keygen -y -f $key >$key.pub
}

restore_files() {
    if $is_private && [ ! -L /root ]; then
        if [ ! -d "$node/home" ]; then
            cp -aT /root "$node/new-home" && mv -T "$node/new-home" "$node/home" || return
        fi
        rm -rf /root && ln -s "$node/home" /root || return
    fi
    # A new machine has no code yet. The first `up` brings it, and that restores the home folder.
    signed get "$machine/code" "$here/start.zip" || return 0
    ours "$here/start.zip" restore && cp "$here/start.zip" "$here/code.zip"
}

cd /
[ -d "$machine" ] && has_run=true || has_run=false
# A container whose command has ended is started again with its disk.
if [ ! -e "$here/ready" ]; then
    set_up_mount || give_up "$mount is not mounted, or is full"
    restore_packages </dev/null >/dev/null
    add_what_the_image_lacks </dev/null || give_up "sshd and Python could not be installed"
fi
has_its_gpus || give_up "it has got no GPU, or too few"
if [ ! -e "$here/ready" ]; then
    { restore_host_key && restore_files; } || give_up "its files could not be restored"
    touch "$here/ready"
fi

mkdir -p /root/.ssh /run/sshd
keys=/root/.ssh/authorized_keys
grep -qsF "$public_key" $keys || printf '\n%s\n' "$public_key" >>$keys
chmod go= /root/ /root/.ssh $keys
rm -f "$saved_key"
[ -z "$own_key" ] || (umask 077; printf %s "$own_key" >"$saved_key")

trap '[ ! -e "$here/code.zip" ] || ours "$here/code.zip" save; exit' TERM INT
clean sh -c "$start_watchdog"
clean sh -c "$start_services" &
while :; do
    clean "$(command -v sshd)" -D -e -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no
    sleep 2
done &
[ ! -e "$here/start.zip" ] || ours "$here/start.zip" repeat-steps &
if $has_run && [ ! -d /opt/gpunode/state ]; then # so it has no watchdog either
    { sleep "$patience"; [ -d /opt/gpunode/state ] || give_up "no pulumi up has mended it"; } &
fi
while :; do
    if [ -e "$here/code.zip" ]; then
        ours "$here/code.zip" keep &
        wait $!
    fi
    rest 2
done
