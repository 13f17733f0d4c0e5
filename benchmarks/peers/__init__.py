"""The same job as a team would write it on other frameworks.

Where there is a choice, it favours the peer. All get the worker's garbage-collector settings. Only those
named for a store or a table save anything, and they save their units but not their tallies or posteriors.
None validates its input, expires its units or steers by open batches.
"""
