"""Every `Codec` with a `tag` in this folder can be named in --up and --down."""
