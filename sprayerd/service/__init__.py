"""The low-priority process that runs the recorder, the cab page and the link between sections."""
