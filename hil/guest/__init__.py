"""A Debian guest in QEMU, for hil.systemd_guest."""
