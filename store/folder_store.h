#pragma once

#include "store/blob_store.h"

namespace lockstep {

// Each blob is the plain file at its key.
std::unique_ptr<BlobStore> OpenFolderStore(const std::string& folder);

}  // namespace lockstep
