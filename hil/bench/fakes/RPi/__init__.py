# noqa: N999
