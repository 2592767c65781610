#!/bin/bash
# Installs this checkout as a service on Raspberry Pi OS, JetPack, Debian or Ubuntu. Run it again to upgrade.
# With --rollback, it exchanges the installed version and the previous one.
set -euo pipefail
shopt -s nullglob
umask 022

readonly ROOT=${SPRAYERD_TEST_ROOT:-}
readonly VENV=$ROOT/opt/sprayerd STATE_DIRECTORY=$ROOT/var/lib/sprayerd CONFIG=$ROOT/etc/sprayerd/sprayerd.toml
readonly STAGED=$VENV.new PREVIOUS=$VENV.previous PI_BOOT_CONFIG=$ROOT/boot/firmware/config.txt
# Each environment holds its own version of SYSTEM_FILES under this directory, so that a rollback restores them too.
readonly SYSTEM_COPY=share/sprayerd/system UNITS=etc/systemd/system
readonly SYSTEM_FILES=(
    etc/udev/rules.d/70-sprayerd.rules "$UNITS"/sprayerd{,-can}.service "$UNITS"/sprayerd.service.d/{argus,cuda}.conf
)
readonly MIN_CUDA_L4T_RELEASE=38 # JetPack 7, the first with CUDA 13
readonly MIN_UPTIME_S=10
# No target's system has this Python version. The unit's sandbox hides uv's default directory, under /root.
export UV_PYTHON_INSTALL_DIR=$ROOT/opt/sprayerd-python
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
checkout_directory=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
python_version=$(<"$checkout_directory/.python-version")

exit_with_error() { echo "error: $*" >&2; exit 1; }
print_warning() { echo "warning: $*" >&2; }
is_pi() { grep -qsa "Raspberry Pi" "$ROOT/proc/device-tree/model"; }
is_pi_5() { grep -qsa bcm2712 "$ROOT/proc/device-tree/compatible"; }
is_jetson() { [[ -f $ROOT/etc/nv_tegra_release ]]; }
is_cuda_jetson() {
    is_jetson && [[ $(<"$ROOT/etc/nv_tegra_release") =~ R([0-9]+) ]] && ((BASH_REMATCH[1] >= MIN_CUDA_L4T_RELEASE))
}
uses_rpi_gpio() { grep -Eqs "^[^#]*driver *= *[\"']rpi-gpio" "$CONFIG"; }
run_pip() { "$STAGED/bin/python" -I -m pip --quiet "$@"; }

# Looks at the PCI bus, so that the GPU's driver may be installed before or after sprayerd.
has_discrete_gpu() {
    local device
    is_jetson && return 1
    for device in "$ROOT"/sys/bus/pci/devices/*; do
        [[ $(<"$device/vendor") == 0x10de && $(<"$device/class") == 0x03* ]] && return 0
    done
    return 1
}

install_missing_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]} == 0)) || { apt-get update && apt-get install -y --no-install-recommends "${missing[@]}"; }
}

install_system_packages() {
    local required=(ca-certificates iproute2 python3-venv)
    is_pi && required+=(python3-picamera2)
    is_jetson && required+=(gir1.2-gstreamer-1.0 gstreamer1.0-plugins-base python3-gi v4l-utils)
    # The system's GPIO modules are built for its own Python, so these are compiled from source.
    is_pi && uses_rpi_gpio && required+=(gcc libc6-dev)
    is_pi_5 && uses_rpi_gpio && required+=(liblgpio-dev swig)
    install_missing_packages "${required[@]}"
    if is_cuda_jetson; then
        install_missing_packages nvidia-jetpack-runtime || print_warning "cannot install CUDA; see 'sprayerd doctor'"
    elif is_jetson; then
        print_warning "the detector will run on the CPU: this Jetson's GPU needs JetPack 7.2 or later"
    fi
}

create_service_user() {
    local group
    id sprayerd &>/dev/null ||
        useradd --system --user-group --home-dir /var/lib/sprayerd --shell /usr/sbin/nologin sprayerd
    for group in dialout gpio render video; do
        groupadd --system --force "$group"
        usermod --append --groups "$group" sprayerd
    done
    # The group may edit the configuration, and arm and disarm.
    install -d -m 2775 -g sprayerd "$(dirname "$CONFIG")"
    if [[ ${SUDO_USER:-root} != root ]]; then
        usermod --append --groups sprayerd,dialout,gpio,render,video "$SUDO_USER"
    fi
}

find_python() {
    local candidates=("$UV_PYTHON_INSTALL_DIR/cpython-$python_version".*/bin/"python$python_version")
    ((${#candidates[@]})) && python=${candidates[-1]}
}

install_python() {
    find_python && return
    echo "Installing Python $python_version"
    /usr/bin/python3 -m venv "$build_directory/bootstrap"
    "$build_directory/bootstrap/bin/pip" --quiet install --only-binary=:all: uv
    "$build_directory/bootstrap/bin/uv" --no-config --no-cache python install --no-bin --compile-bytecode \
        "$python_version" && find_python && return
    exit_with_error "cannot download Python $python_version; check the network, or set UV_PYTHON_INSTALL_MIRROR"
}

# Builds the new version beside the installed one, which keeps running and is unaffected by a failure.
stage_program() {
    local source=$build_directory/source extra="" cpu_runtime
    echo "Installing the Python packages"
    if [[ -x $VENV/bin/pip && $(realpath "$VENV/bin/python") == "$(realpath "$python")" ]]; then
        # Keeps plug-ins and avoids downloads. pip, Python and sed replace a file, and never write through a hard link.
        cp -al "$VENV" "$STAGED"
    else
        "$python" -m venv "$STAGED"
    fi
    # Build from a copy, so that no root-owned files are left in the checkout.
    mkdir "$source"
    cp -RL "$checkout_directory"/{pyproject.toml,README.md,LICENSE,sprayerd} "$source"
    has_discrete_gpu && extra="[cuda]"
    if is_cuda_jetson; then
        # No environment marker identifies a Jetson. Its CUDA libraries are JetPack's own.
        sed -i -E '/"onnxruntime>=/d; s/("onnxruntime-gpu>=[^;"]*);[^"]*"/\1"/' "$source/pyproject.toml"
        cpu_runtime=("$STAGED"/lib/*/site-packages/onnxruntime-*.dist-info)
        ((${#cpu_runtime[@]} == 0)) || run_pip uninstall --yes onnxruntime onnxruntime-gpu
    fi
    run_pip install --only-binary=:all: --no-compile "$source$extra"
    if uses_rpi_gpio; then
        if is_jetson; then
            run_pip install Jetson.GPIO
        elif is_pi_5; then
            run_pip install rpi-lgpio
        elif is_pi; then
            run_pip install RPi.GPIO
        fi
    fi
    # The service cannot write bytecode. Some packages ship files that are not meant to compile, so errors are ignored.
    "$STAGED/bin/python" -I -m compileall -qq -j 0 -x '/(tests?|transformers)/' "$STAGED/lib" || true
    "$STAGED/bin/python" -I -c 'import onnxruntime, sprayerd.cli.main, sprayerd.daemon.main_loop' ||
        exit_with_error "the new version cannot be imported; the installed one is unchanged"
    # A field has no internet, so `sprayerd learn` cannot download them when it needs them.
    "$STAGED/bin/python" -I -m sprayerd.learning.pretrained_weights ||
        print_warning "'sprayerd learn' has no pretrained weights; connect to the internet and run this again"
    # Scripts name their interpreter by its final path.
    find "$STAGED/bin" "$STAGED/pyvenv.cfg" -maxdepth 1 -type f -size -64k -exec sed -i "s|$STAGED|$VENV|g" {} +
}

stage_system_files() {
    local output_directory=$STAGED/$SYSTEM_COPY drop_in drop_ins=()
    rm -rf "$output_directory"
    install -D -m 644 -t "$output_directory/etc/udev/rules.d" "$checkout_directory/deploy/70-sprayerd.rules"
    install -D -m 644 -t "$output_directory/$UNITS" "$checkout_directory"/systemd/*.service
    is_jetson && drop_ins+=(argus.conf)
    if is_cuda_jetson || has_discrete_gpu; then drop_ins+=(cuda.conf); fi
    for drop_in in "${drop_ins[@]}"; do
        install -D -m 644 -t "$output_directory/$UNITS/sprayerd.service.d" "$checkout_directory/systemd/$drop_in"
    done
}

# Makes SYSTEM_FILES under the directory $2 equal to those under $1, absent ones included.
copy_system_files() {
    local path
    for path in "${SYSTEM_FILES[@]}"; do
        if [[ -f $1/$path ]]; then install -D -m 644 "$1/$path" "$2/$path"; else rm -f "$2/$path"; fi
    done
}

# Moves the environment $1 into service, and the one in service to PREVIOUS.
activate_environment() {
    if [[ -d $VENV ]]; then
        copy_system_files "$ROOT" "$VENV/$SYSTEM_COPY"
        if [[ -f $ROOT/$UNITS/sprayerd.service ]]; then systemctl stop sprayerd; fi
    fi
    [[ $1 == "$STAGED" ]] || mv -T "$1" "$STAGED"
    rm -rf "$PREVIOUS"
    sync # a power cut must not leave the new name on unwritten files
    if [[ -d $VENV ]]; then mv -T "$VENV" "$PREVIOUS"; fi
    mv -T "$STAGED" "$VENV"
    copy_system_files "$VENV/$SYSTEM_COPY" "$ROOT"
    ln -sfn "$VENV/bin/sprayerd" "$ROOT/usr/local/bin/sprayerd"
    udevadm control --reload
    udevadm trigger --subsystem-match=gpio --subsystem-match=tty --subsystem-match=usb
    systemctl daemon-reload
    systemctl enable --quiet sprayerd
    sync
}

configure_kernel() {
    local parameter=$ROOT/sys/module/uvcvideo/parameters/hwtimestamps
    # Without this, a Pi holds an output at its last level after the process that set it has died.
    if is_pi && [[ -f $PI_BOOT_CONFIG ]] && ! grep -q '^dtparam=strict_gpiod' "$PI_BOOT_CONFIG"; then
        printf '\n# sprayerd begin\n[all]\ndtparam=strict_gpiod\n# sprayerd end\n' >>"$PI_BOOT_CONFIG"
        echo "Reboot before spraying: $PI_BOOT_CONFIG has changed."
    fi
    # This moves a USB camera's timestamps to the exposure, which would invalidate an existing timing calibration.
    if [[ ! -f $CONFIG || ! -d $VENV ]]; then
        mkdir -p "$ROOT/etc/modprobe.d"
        echo "options uvcvideo hwtimestamps=1" >"$ROOT/etc/modprobe.d/sprayerd.conf"
        if [[ -f $parameter ]]; then echo 1 >"$parameter"; fi
    fi
}

# Succeeds if the service becomes ready and then runs for MIN_UPTIME_S without a restart.
start_service() {
    local invocation_id
    if systemctl start sprayerd; then
        invocation_id=$(systemctl show --value -p InvocationID sprayerd)
        sleep "$MIN_UPTIME_S"
        systemctl is-active --quiet sprayerd &&
            [[ $(systemctl show --value -p InvocationID sprayerd) == "$invocation_id" ]] && return 0
    fi
    journalctl --unit sprayerd --lines 15 --output cat --no-pager >&2
    return 1
}

# The tank count and the job's checkpoint, which a new version may rewrite in a format that the old one cannot read.
copy_state_files() {
    local paths=("$1"/*.json)
    ((${#paths[@]} == 0)) || cp -a "${paths[@]}" "$2"
}

upgrade_service() {
    if [[ -f $ROOT/$UNITS/sprayerd.service ]]; then systemctl stop sprayerd; fi
    mkdir "$build_directory/state"
    copy_state_files "$STATE_DIRECTORY" "$build_directory/state"
    activate_environment "$STAGED"
    if [[ ! -f $CONFIG ]]; then
        echo "Installed. Log in again, then run:"
        echo "  sprayerd init /etc/sprayerd/sprayerd.toml && sprayerd doctor && sudo systemctl start sprayerd"
        return
    fi
    if start_service; then
        echo "Installed. The service is running, disarmed. Run 'sprayerd doctor' to check this computer."
        return
    fi
    if [[ -d $PREVIOUS ]]; then
        activate_environment "$PREVIOUS"
        copy_state_files "$build_directory/state" "$STATE_DIRECTORY"
        if start_service; then
            rm -rf "$PREVIOUS" # so that --rollback cannot select the version that failed
            exit_with_error "the new version did not start, so the previous one was restored and is running"
        fi
        # Neither version starts, so the cause is the rig or the configuration.
        activate_environment "$PREVIOUS"
        systemctl start --no-block sprayerd
    fi
    print_warning "installed, but the service does not start, and no earlier version does; run 'sprayerd doctor'"
}

roll_back() {
    [[ -d $PREVIOUS ]] || exit_with_error "there is no previous version in $PREVIOUS"
    activate_environment "$PREVIOUS"
    [[ ! -f $CONFIG ]] || start_service || exit_with_error "the previous version is restored, but does not start"
    echo "The previous version is restored. The same command undoes this."
}

main() {
    [[ $* == "" || $* == --rollback ]] || exit_with_error "the only option is --rollback, got: $*"
    ((EUID == 0)) || exit_with_error "run it as root: sudo $0"
    [[ -d /run/systemd/system ]] ||
        exit_with_error "this computer does not run systemd; use 'pip install .' and 'sprayerd run'"
    [[ $(dpkg --print-architecture) == @(amd64|arm64) ]] ||
        exit_with_error "expected a 64-bit Raspberry Pi OS, JetPack, Debian or Ubuntu"
    exec 9>/run/sprayerd-install.lock
    flock --nonblock 9 || exit_with_error "another installer is running"
    trap '' HUP # a dropped SSH connection must not leave the service stopped
    # A power cut between the renames of activate_environment leaves only the previous version.
    if [[ ! -d $VENV && -d $PREVIOUS ]]; then mv -T "$PREVIOUS" "$VENV"; fi
    rm -rf "$STAGED"
    if [[ $* == --rollback ]]; then
        roll_back
        return
    fi
    build_directory=$(mktemp -d -p /var/tmp) # /tmp may be in memory, and the CUDA libraries are large
    export TMPDIR=$build_directory
    trap 'rm -rf "$build_directory" "$STAGED"' EXIT
    install_system_packages
    install_python
    stage_program
    stage_system_files
    create_service_user
    configure_kernel
    upgrade_service
}

[[ ${BASH_SOURCE[0]} != "$0" ]] || main "$@"
