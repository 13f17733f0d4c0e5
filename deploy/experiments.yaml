# What `docker compose up` declares. After a change: docker compose run --rm apply
experiments:
  checkout-button:
    arms: [control, green, blue]
    goal: purchase
