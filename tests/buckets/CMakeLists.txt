# One test, since a new SeaweedFS takes 15 seconds to accept writes.
lockstep_python_tests(buckets PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cluster)
