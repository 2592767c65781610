"""Set-up from the cab page. The daemon stops meanwhile, so that each task has the devices as a command would."""
