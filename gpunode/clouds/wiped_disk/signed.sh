# shellcheck shell=sh disable=SC2154
# Puts files on the mount and gets them back. Others may write there, so each file begins with a
# tag over its path and its content. start.sh sets `here` and `machine` above these lines.

tag() {
    { cat "$here/key"; { echo "$1"; sha256sum <"$2"; } | sha256sum; } | sha256sum | head -c 64
}

put() {
    mkdir -p "${2%/*}" && rm -f "$2.new" || return
    (set -C; { tag "$2" "$1" && cat "$1"; } >"$2.new") && sync "$2.new" && mv -fT "$2.new" "$2"
}

get() {
    [ -f "$1" ] && tail -c +65 "$1" >"$2" && [ "$(head -c 64 "$1")" = "$(tag "$1" "$2")" ] && return
    rm -f "$2"
    false
}

# apt calls these two around each change, so that the mount has every package that was added.

add_packages() {
    while read -r file; do
        put "$file" "$machine/packages/$(dpkg-deb --field "$file" Package).deb" || return
    done
}

drop_packages() {
    # shellcheck disable=SC2016
    installed=$(dpkg-query -Wf '${Package}.deb ${db:Status-Status}\n') || return 0
    installed=$(echo "$installed" | grep -v ' not-installed$\| config-files$' | cut -d' ' -f1)
    for file in "$machine"/packages/*.deb; do
        echo "$installed" | grep -qxF -- "${file##*/}" || rm -f "$file"
    done
}

"$@"
