"""What the fork's subcommands share.

`client` talks to a server, `launch` starts one, and `report` prints a command's result
and ends it. `values` parses arguments, and `files` reads text. `signals` lets a command
end in good order, and `wills` cleans up after one that is killed.
"""
