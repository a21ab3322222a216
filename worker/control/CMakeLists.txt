# What ranks decide together. It knows no device, file or network.
lockstep_library(control SOURCES request_agreement.cc save_protocol.cc trace_queue.cc
                 DEPS lockstep_base)
