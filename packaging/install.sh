#!/bin/sh
# Installs edge-agent as a service, from a checkout or from an offline bundle.
# Running it again upgrades, or does nothing. Identity, models and settings stay.
set -eu
umask 022

prefix=/opt/edge-agent
venv=$prefix/venv
unit=/etc/systemd/system/edge-agent.service
template=/etc/systemd/system/edge-agent@.service
enabled_units=/etc/systemd/system/multi-user.target.wants
completion=/usr/local/share/bash-completion/completions/edge-agent
source=$(dirname "$(dirname "$(readlink -f "$0")")")

usage() {
    echo "Usage: sudo sh $0 [--python PATH | --uninstall]"
    echo "  --python PATH  Use this Python, 3.10 or later, and its CUDA torch if it has one."
    echo "  --uninstall    Remove the program. Its state and /etc/mecfl stay."
}

fail() {
    echo "error: $*" >&2
    exit 1
}

is_bundle() { [ -d "$source/wheels" ]; }
is_booted() { [ -d /run/systemd/system ]; }

# Sets arch, and from boards.txt: board, python_version and pins.
identify() {
    # Not uname alone: 32-bit Raspberry Pi OS runs a 64-bit kernel.
    [ "$(getconf LONG_BIT)" = 64 ] ||
        fail "this system is 32-bit, and neither torch nor onnxruntime is built for that;" \
            "write a 64-bit image to the card (a Pi 3, 4, 5 or Zero 2 can run one)"
    case $(uname -m) in
    aarch64) arch=arm64 ;;
    x86_64) arch=amd64 ;;
    *) fail "torch is not built for $(uname -m); use an arm64 or x86-64 board" ;;
    esac
    glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || fail "torch needs glibc; use Debian or Ubuntu"
    row=$(awk -v arch="$arch" -v minor="${glibc##*.}" \
        '$2 == arch && substr($3, 3) + 0 <= minor + 0 { row = $0 } END { print row }' \
        "$source/packaging/boards.txt")
    if [ -z "$row" ] && is_bundle; then
        fail "this bundle is for $(cut -d' ' -f1 "$source/packaging/boards.txt"), and the board is" \
            "$arch with $glibc; make another with \`make bundle BOARD=...\`"
    fi
    [ -n "$row" ] || fail "$glibc is too old for torch; install a newer system"
    read -r board _ _ python_version _ pins <<EOF
$row
EOF
}

# The service's user must be able to run it, which rules out most Pythons in a home directory.
suits() {
    test='(3, 10) <= sys.version_info[:2] <= (3, 14)'
    if is_bundle; then test="'%d.%d' % sys.version_info[:2] == '$python_version'"; fi
    runuser -u nobody -- "$1" -I -c "import sys; sys.exit(not ($test))" 2>/dev/null
}

choose_python() {
    if [ -n "$python" ]; then
        is_bundle || python_version="3.10 to 3.14"
        suits "$python" || fail "$python is not a Python $python_version that all users may run; name another"
        python=$(command -v "$python")
    elif [ -d "$source/python" ]; then
        python=$prefix/python/bin/python3
    else
        for python in "$(cat $prefix/base 2>/dev/null)" /usr/bin/python3 "/usr/bin/python$python_version"; do
            if suits "$python"; then return; fi
        done
        ! is_bundle || fail "this bundle, for $board, needs Python $python_version; name one with --python"
        python=$prefix/python/bin/python3
        fetch_python
    fi
}

fetch_python() {
    echo "This system's Python is too old. Fetching $python_version from conda-forge."
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        conda=$scratch/micromamba
        release=https://github.com/mamba-org/micromamba-releases/releases/latest/download
        wget -qO "$conda" "$release/micromamba-linux-$(uname -m | sed s/x86_//)" ||
            fail "wget could not fetch micromamba; install it, or use an offline bundle"
        chmod +x "$conda"
    }
    rm -rf $prefix/python
    CONDA_PKGS_DIRS=$scratch/conda "$conda" create --yes --quiet --prefix $prefix/python \
        --override-channels --channel conda-forge "python=$python_version" ||
        fail "no Python could be fetched; check the network, or use an offline bundle"
}

# Sets vendor to the version of a CUDA torch that the Python already has, and pins that.
keep_vendors_torch() {
    probe='import torch, importlib.metadata as m; assert torch.version.cuda; print(m.version("torch"))'
    vendor=$(runuser -u nobody -- "$python" -I -c "$probe" 2>/dev/null) || vendor=
    if [ -n "$vendor" ]; then
        pins="torch==$vendor $(echo "$pins" | sed 's/torch==[^ ]*//')"
        echo "Keeping the CUDA torch $vendor."
        case $vendor in 2.[0-3].*)
            extras='[forest]'
            echo "Opacus needs torch 2.4, so this board will decline jobs with per-record privacy."
            ;;
        esac
    elif [ -e /etc/nv_tegra_release ]; then
        echo "Note: $python has no CUDA torch that all users can import, so the agent will train on"
        echo "the CPU. On JetPack 6, install NVIDIA's torch with sudo, and run this again."
    fi
}

# Debian's Python may lack pip. A bundle brings its own.
run_pip() {
    if is_bundle; then
        "$venv/bin/python" "$(echo "$source"/wheels/pip-*.whl)/pip" "$@" \
            --no-index --find-links "$source/wheels"
    else
        "$venv/bin/python" -m pip "$@"
    fi
}

# An environment that still suits is kept, with any plug-ins that were installed in it.
make_environment() {
    recipe="$python $("$python" -V | cut -d. -f1,2) ${vendor:+with a CUDA torch}"
    if [ "$recipe" != "$(cat $venv/recipe 2>/dev/null)" ]; then
        stop
        "$python" -m venv --clear --without-pip ${vendor:+--system-site-packages} $venv
        is_bundle || "$venv/bin/python" -m ensurepip >/dev/null 2>&1 ||
            { apt-get update -qq && apt-get install -y -qq python3-venv && "$venv/bin/python" -m ensurepip; } ||
            fail "$python has no pip; install its venv package, or use an offline bundle"
        is_bundle || run_pip install --quiet --upgrade pip
        echo "$python" >$prefix/base
        echo "$recipe" >$venv/recipe
    fi
}

install_libraries() {
    # shellcheck disable=SC2086
    run_pip install --quiet --no-compile --only-binary :all: pip $pins "$wheel$extras" ||
        fail "pip could not install the libraries; correct the error above, and run this again"
    # pip takes a changed wheel of the same version for installed.
    run_pip install --quiet --no-compile --no-deps --force-reinstall "$wheel"
    "$venv/bin/python" -I "$source/packaging/warm.py" mec_core edge_agent ||
        fail "a library does not load on this board; try another Python, with --python"
}

install_service() {
    install -Dm644 "$source/systemd/edge-agent.sysusers" /etc/sysusers.d/edge-agent.conf
    systemd-sysusers /etc/sysusers.d/edge-agent.conf
    for name in agent.toml policy.toml; do
        [ -e "/etc/mecfl/$name" ] || install -Dm644 "$source/packaging/etc/$name" "/etc/mecfl/$name"
    done
    install -Dm644 "$source/docs/deploy.md" $prefix/deploy.md
    ln -sf $venv/bin/edge-agent /usr/local/bin/edge-agent
    mkdir -p "$(dirname $completion)"
    _EDGE_AGENT_COMPLETE=source_bash $venv/bin/edge-agent >$completion
    [ -e $unit ] && first=false || first=true
    sed "s|/usr/share/doc/edge-agent|$prefix|" "$source/systemd/edge-agent.service" >$unit
    sed -f "$source/systemd/template.sed" $unit >$template
    if $first; then systemctl --quiet enable edge-agent; fi
}

stop() {
    changed=true
    rm -f $prefix/installed
    if is_booted && [ -e $unit ]; then systemctl stop edge-agent 'edge-agent@*'; fi
}

# Whatever the outcome, since an upgrade that could not be fetched has changed nothing.
finish() {
    rm -rf "$scratch"
    if $changed && is_booted && [ -e $unit ]; then
        systemctl daemon-reload
        ! systemctl --quiet is-enabled edge-agent || systemctl start edge-agent
        for link in "$enabled_units"/edge-agent@*.service; do
            [ ! -L "$link" ] || systemctl start "${link##*/}"
        done
    fi
}

uninstall() {
    stop
    [ ! -e $unit ] || systemctl --quiet disable edge-agent
    rm -f "$enabled_units"/edge-agent@*.service
    rm -rf $prefix $unit $template $completion /usr/local/bin/edge-agent /etc/sysusers.d/edge-agent.conf
    ! is_booted || systemctl daemon-reload
    echo "Removed edge-agent. Its key, model and settings stay in /var/lib/edge-agent and /etc/mecfl."
}

install_agent() {
    scratch=$(mktemp -d /var/tmp/edge-agent.XXXXXX) # /tmp may be in memory
    trap finish EXIT
    export TMPDIR="$scratch" PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
    mkdir -p $prefix
    choose_python
    keep_vendors_torch
    if is_bundle; then
        wheel=$(echo "$source"/wheels/mecfl-*.whl)
    else
        make_environment
        run_pip wheel --quiet --no-deps --wheel-dir "$scratch" "$source"
        wheel=$(echo "$scratch"/mecfl-*.whl)
    fi
    stamp=$({
        cat "$wheel" "$source/systemd/edge-agent.service" "$0"
        echo "$python $pins"
        ! is_bundle || ls "$source/wheels"
    } | sha256sum)
    if [ "$(cat $prefix/installed 2>/dev/null)" = "$stamp" ]; then
        echo "edge-agent is up to date."
        return
    fi
    stop
    if [ -d "$source/python" ] && [ "$python" = $prefix/python/bin/python3 ]; then
        rm -rf $prefix/python
        cp -R --preserve=timestamps "$source/python" $prefix/python
    fi
    make_environment
    install_libraries
    install_service
    echo "$stamp" >$prefix/installed
    echo "Installed $(/usr/local/bin/edge-agent --version)."
    [ -e /var/lib/edge-agent/settings.json ] || echo "Next: sudo edge-agent join TOKEN --data PATH"
}

python='' changed=false extras='[privacy,forest]'
case "$#:${1-}" in
0: | 1:--uninstall) ;;
2:--python) python=$2 ;;
1:--help | 1:-h) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac
[ "${1-}" = --uninstall ] || identify
[ "$(id -u)" = 0 ] || fail "this installs a service; run it with sudo"
[ ! -e /usr/lib/edge-agent/pyvenv.cfg ] ||
    fail "the Debian package is installed here; use apt to upgrade or remove it"
command -v systemctl >/dev/null || fail "this system has no systemd; use \`pip install .\` instead"
if [ "${1-}" = --uninstall ]; then uninstall; else install_agent; fi
