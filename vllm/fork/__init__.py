"""What the fork's features share. Each may import this package, which imports none.

Start with `registry`, which lists the features. `access` decides who may use the
engine, and `paths` says which routes run the model or need no key. `bodies` reads a
request, `aborts` and `responses` tell its caller that it was cut short, and `shutdown`
bounds the server's exit. `commands` holds what the subcommands share.
"""
