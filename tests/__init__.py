import gc

# Here, as the tests' own processes import it too. By default, collecting takes a tenth of the time of tracing.
gc.set_threshold(200_000)
