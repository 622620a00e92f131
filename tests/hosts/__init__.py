"""One model over two hosts, which are Linux namespaces on this machine."""
