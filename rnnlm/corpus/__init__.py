"""From text files to tokens and datasets. Never imports torch."""
