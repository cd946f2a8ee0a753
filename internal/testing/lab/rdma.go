package lab

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// Resources counts the objects of the RDMA device as the kernel sees them, its own among them.
type Resources struct {
	Contexts int `json:"ctx"`
	PDs      int `json:"pd"`
	CQs      int `json:"cq"`
	QPs      int `json:"qp"`
	SRQs     int `json:"srq"`
	MRs      int `json:"mr"`
	CMIDs    int `json:"cm_id"`
}

// Resources reads `rdma resource`.
func (g *Guest) Resources() Resources {
	g.t.Helper()
	out := g.In("").Run("rdma -j resource show %s", g.Device())
	var devices []Resources
	if err := json.Unmarshal([]byte(out), &devices); err != nil || len(devices) != 1 {
		g.t.Fatalf("%v: cannot read `rdma resource` (%v): %s", g, err, out)
	}
	return devices[0]
}

// AwaitResources waits until the counts are those of an earlier call to Resources.
func (g *Guest) AwaitResources(want Resources) {
	g.t.Helper()
	Eventually(g.t, CommandTimeout/2, func() error {
		if got := g.Resources(); got != want {
			return fmt.Errorf("%v holds %+v, want %+v", g, got, want)
		}
		return nil
	})
}

// CMCounter reads a counter of the kernel's connection manager. The group is "rx_msgs", "tx_msgs",
// "tx_retries" or "rx_duplicates", and the message one of "req", "mra", "rej", "rep", "rtu", "dreq" and "drep".
func (g *Guest) CMCounter(group, message string) int {
	g.t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(g.ReadFile("/sys/class/infiniband/" + g.Device() + "/ports/1/cm_" + group + "/" + message)))
	g.must(err)
	return n
}

func (g *Guest) awaitFile(path, want string) {
	g.t.Helper()
	Eventually(g.t, CommandTimeout, func() error {
		if got := strings.TrimSpace(g.ReadFile(path)); got != want {
			return fmt.Errorf("%v: %s holds %q, want %q", g, path, got, want)
		}
		return nil
	})
}
