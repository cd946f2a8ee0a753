package lab

import "fmt"

// AsNetAdmin goes before a command to run it as the shipped unit runs the daemon: as a user with only
// CAP_NET_ADMIN and no limit on locked memory. That user can open rdma_cm and uverbs devices, but not umad.
const AsNetAdmin = "prlimit --memlock=unlimited setpriv --reuid 65534 --regid 65534 --clear-groups " +
	"--bounding-set -all,+net_admin --inh-caps +net_admin --ambient-caps +net_admin "

// LaunchUnprivilegedDaemon is LaunchDaemon under AsNetAdmin, in the first namespace. It needs rdma_ucm loaded.
func (g *Guest) LaunchUnprivilegedDaemon(format string, args ...any) *Daemon {
	g.t.Helper()
	return AsDaemon(g.In("").Start("%s%s %s", AsNetAdmin, g.InstallDaemon(), fmt.Sprintf(format, args...)))
}
