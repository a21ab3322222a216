lockstep_test(hub SOURCES blob_store_test.cc hub_download_test.cc loopback_server.cc
              DEPS lockstep_hub lockstep_store)
