pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(tinyxml2 REQUIRED IMPORTED_TARGET tinyxml2)

lockstep_library(store
  SOURCES aws_settings.cc blob_cache.cc blob_store.cc folder_store.cc lease.cc s3_buckets.cc
          s3_client.cc s3_store.cc s3_upload.cc
  DEPS lockstep_base absl::time PkgConfig::curl PkgConfig::tinyxml2)

file(GLOB arrow_s3 ${LOCKSTEP_ARROW_WHEELS}/pyarrow/libarrow_s3.so.*)
file(GLOB arrow_core ${LOCKSTEP_ARROW_WHEELS}/pyarrow/libarrow.so.*)
add_executable(lockstep-aws-credentials credentials_main.cc)
target_include_directories(lockstep-aws-credentials SYSTEM PRIVATE
                           ${LOCKSTEP_ARROW_WHEELS}/pyarrow/include)
target_link_libraries(lockstep-aws-credentials PRIVATE ${arrow_s3} ${arrow_core})
set_target_properties(lockstep-aws-credentials PROPERTIES INSTALL_RPATH $ORIGIN/../lib/lockstep)
install(TARGETS lockstep-aws-credentials)
install(FILES ${arrow_s3} DESTINATION lib/lockstep)
