#include "cli/commands.h"
#include "cli/terminal.h"
#include "server/access/credentials.h"
#include "server/access/token_folder.h"

namespace lockstep::cli {

absl::Status ChangeCredentials(const CredentialsArguments& arguments) {
  const std::string& folder = arguments.folder;
  if (arguments.hosts.empty() && !arguments.add_user && !arguments.remove_user)
    return InvalidArgument(
        "--host is required to make credentials. To change some, give "
        "--add-user or --remove-user.");
  if (!arguments.hosts.empty()) {
    RETURN_IF_ERROR(CreateCredentials(folder, arguments.hosts));
    PrintRemark(fmt::format(
        "Start the coordinator with --credentials {}. Give each agent ca.pem "
        "and agent.token, to name with --ca-file and --token-file. "
        "submitter.token is an admin's; --add-user makes one for each user.",
        folder));
  }
  if (arguments.remove_user) {
    RETURN_IF_ERROR(RemoveUser(folder, *arguments.remove_user));
    PrintRemark("The token is revoked. That user's jobs go on.");
  }
  if (!arguments.add_user) return absl::OkStatus();
  Caller user{*arguments.add_user, Role::kUser};
  if (arguments.admin) user.role = Role::kAdmin;
  if (arguments.reader) user.role = Role::kReader;
  ASSIGN_OR_RETURN(const std::string path, AddUser(folder, user));
  PrintResult(path + "\n");
  return absl::OkStatus();
}

}  // namespace lockstep::cli
