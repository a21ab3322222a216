lockstep_test(hub SOURCES hub_download_test.cc loopback_server.cc
              DEPS lockstep_hub)
