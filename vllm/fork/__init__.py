"""What the fork's features share. Each may import this package, which imports none.

`registry` lists the features. `access` decides who may use the engine, and `paths`
which routes run the model or need no key. `bodies` reads a request, `aborts` tells its
caller that it was cut short, and `shutdown` bounds the server's exit.
"""
