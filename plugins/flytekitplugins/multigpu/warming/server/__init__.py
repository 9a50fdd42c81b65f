"""The warm server: a fork server that has also imported the libraries, and has checked each import."""
