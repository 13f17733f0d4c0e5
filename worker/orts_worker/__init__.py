"""Adaptive experiments on your own Kafka."""

# Spelled so that both pip and Helm accept it.
__version__ = "0.2.0-dev"
