"""The HTTP server: pytorch-rnn's protocol, stored conversations, and a page."""
