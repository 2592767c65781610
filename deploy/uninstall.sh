#!/bin/bash
# Removes the service and the program. The configuration, the recordings and their owner stay, unless --purge is given.
set -euo pipefail

exit_with_error() { echo "error: $*" >&2; exit 1; }

[[ $* == "" || $* == --purge ]] || exit_with_error "the only option is --purge, got: $*"
((EUID == 0)) || exit_with_error "run it as root: sudo $0"

if [[ -f /etc/systemd/system/sprayerd.service ]]; then
    systemctl disable --quiet --now sprayerd # closes the valves
fi
rm -rf /etc/systemd/system/sprayerd{,-can}.service /etc/systemd/system/sprayerd.service.d/{argus,cuda}.conf \
    /etc/udev/rules.d/70-sprayerd.rules /etc/modprobe.d/sprayerd.conf /usr/local/bin/sprayerd \
    /opt/sprayerd{,.new,.previous,-python} /var/cache/sprayerd /run/sprayerd
systemctl daemon-reload
udevadm control --reload
if grep -qs '^# sprayerd end$' /boot/firmware/config.txt; then
    sed -i '/^# sprayerd begin$/,/^# sprayerd end$/d' /boot/firmware/config.txt
fi

if [[ $* == --purge ]]; then
    rm -rf /etc/sprayerd /var/lib/sprayerd /etc/systemd/system/sprayerd.service.d
    if id sprayerd &>/dev/null; then userdel sprayerd; fi
    if getent group sprayerd >/dev/null; then groupdel sprayerd; fi
    echo "Removed, with the configuration and the recordings."
else
    echo "Removed. /etc/sprayerd and /var/lib/sprayerd are kept; --purge deletes them."
fi
