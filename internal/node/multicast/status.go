package multicast

import (
	"fmt"

	"ipoibd/internal/report/status"
)

// Status describes the groups, and names the first that we should receive and do not.
func (t *Table) Status() (groups []status.Group, problems []string) {
	for _, g := range t.all {
		s := status.Group{MGID: g.mgid.String(), State: "joining", SendOnly: !g.receive}
		switch {
		case g.err != nil:
			s.State, s.Error = "failed", g.err.Error()
			if g.receive && problems == nil {
				problems = append(problems, fmt.Sprintf("multicast group %v could not be joined: %v", g.mgid, g.err))
			}
		case g.joined:
			s.State = "joined"
		}
		groups = append(groups, s)
	}
	if problems == nil && !t.broadcast().way.IsOpen() {
		problems = append(problems, "the broadcast group is not joined yet: on InfiniBand, check the subnet manager")
	}
	return groups, problems
}

// MTU returns the longest IP packet that can be broadcast, or zero while none can.
func (t *Table) MTU() int {
	if way := &t.broadcast().way; way.IsOpen() {
		return way.To.MTU()
	}
	return 0
}
