package port

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

// notReadyCounters are the names under which drivers count messages that found no receive buffer.
var notReadyCounters = map[string][]string{
	// Here: mlx5, which counts datagrams too; mlx4; SoftRoCE.
	"rx": {"out_of_buffer", "rq_num_rnr", "send_rnr_err"},
	// At a peer: the same three, and bnxt_re.
	"tx": {"rnr_nak_retry_err", "sq_num_rnr", "rcvd_rnr_err", "rnr_naks_rcvd"},
}

// NotReady returns how often a message to a port ("rx") and from it ("tx") found no receive buffer,
// for all its users. What the driver does not count is left out. Reading may wait for the firmware.
func NotReady(root fs.FS, device string, port uint8) map[string]uint64 {
	counts := map[string]uint64{}
	for direction, names := range notReadyCounters {
		for _, name := range names {
			text, _ := fs.ReadFile(root, fmt.Sprintf("sys/class/infiniband/%s/ports/%d/hw_counters/%s", device, port, name))
			if n, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
				counts[direction] = n
				break
			}
		}
	}
	return counts
}
