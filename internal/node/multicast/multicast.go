package node

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ipoibd/datapath"
	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

const (
	// maxSendOnlyGroups bounds the groups that we only send to; the oldest makes room.
	// Those that we receive are bounded by the host's own limits and the adapter's.
	maxSendOnlyGroups = 256
	// sendOnlyLifetime is how long such a group is kept. The next packet joins it again.
	sendOnlyLifetime = 3 * time.Minute
	// maxGroupAddrs bounds the IPv6 addresses of one MGID, which can differ in their top 48 bits.
	maxGroupAddrs = 16
	rejoinPeriod  = 2 * time.Second
)

type group struct {
	mgid    verbs.GID
	way     way
	addrs   []netip.Addr // that the workers send to it
	receive bool         // the host or ND listens to it

	joined   bool // as what it should be, or else failed with err
	err      error
	attached bool
	due      time.Time // to try again, or for a send-only group to go
}

type groupTable struct {
	all       []*group // the broadcast group first, then by age
	byMGID    map[verbs.GID]*group
	qkey      verbs.QKey
	mtu       verbs.MTU // the broadcast group's, which is the link's (RFC 4391 §7)
	started   bool      // the UD queue pair has its Q_Key
	unsettled bool      // some group may need a join
	due       time.Time // the earliest of any group
}

func (t *groupTable) broadcast() *group { return t.all[0] }

func (n *Node) startGroups() {
	n.groups.byMGID = map[verbs.GID]*group{}
	n.addGroup(wire.BroadcastGroup(n.Binding.PKey)).receive = true
}

func (n *Node) addGroup(mgid verbs.GID) *group {
	g := &group{mgid: mgid}
	n.groups.all = append(n.groups.all, g)
	n.groups.byMGID[mgid] = g
	n.groups.unsettled = true
	return g
}

// groupFor returns a group to send to, as a send-only member unless we are one already.
func (n *Node) groupFor(mgid verbs.GID) *group {
	if g := n.groups.byMGID[mgid]; g != nil {
		return g
	}
	sendOnly := slices.DeleteFunc(slices.Clone(n.groups.all), func(g *group) bool { return g.receive })
	if len(sendOnly) >= maxSendOnlyGroups {
		n.leave(sendOnly[0])
	}
	return n.addGroup(mgid)
}

// unusable reports whether there is no point in waiting for g.
func (n *Node) unusable(g *group) bool {
	return g.way.to == nil && (g.err != nil || n.groups.broadcast().err != nil)
}

func (n *Node) sendToGroup(mgid verbs.GID, d datagram) {
	if g := n.groupFor(mgid); n.unusable(g) {
		n.Stats.TxDrops[stats.DropNoMulticast].Add(1)
	} else {
		n.sendOrHold(&g.way, d)
	}
}

// findGroup answers a worker that has packets for a group.
func (n *Node) findGroup(addr netip.Addr) {
	g := n.groups.broadcast()
	if addr != datapath.Broadcast {
		g = n.groupFor(wire.MulticastGroup(n.Binding.PKey, addr))
	}
	if n.unusable(g) {
		n.path.ClearHop(addr, stats.DropNoMulticast)
		return
	}
	if !slices.Contains(g.addrs, addr) {
		if len(g.addrs) == maxGroupAddrs {
			n.path.ClearHop(g.addrs[0], stats.DropTableFull)
			g.addrs = slices.Delete(g.addrs, 0, 1)
		}
		g.addrs = append(g.addrs, addr)
	}
	if g.way.to != nil {
		n.path.SetHop(addr, nil, g.way.to)
	}
}

// followMemberships joins what the host and ND listen to, and leaves what they no longer do.
func (n *Node) followMemberships() {
	wanted := map[verbs.GID]bool{n.groups.broadcast().mgid: true}
	for _, addr := range slices.Concat(n.neighbours.Groups(), n.host.Groups) {
		mgid := wire.MulticastGroup(n.Binding.PKey, addr)
		wanted[mgid] = true
		g := n.groups.byMGID[mgid]
		if g == nil {
			g = n.addGroup(mgid)
		}
		if !g.receive {
			g.receive, g.joined, g.way.finding, g.due = true, false, false, time.Time{}
			n.groups.unsettled = true
		}
	}
	for _, g := range slices.Clone(n.groups.all) {
		if g.receive && !wanted[g.mgid] {
			n.leave(g)
		}
	}
}

func (n *Node) leave(g *group) {
	n.closeGroup(g)
	n.Subnet.Leave(n.now, g.mgid)
	delete(n.groups.byMGID, g.mgid)
	n.groups.all = slices.DeleteFunc(n.groups.all, func(o *group) bool { return o == g })
}

// closeGroup stops a group's traffic both ways.
func (n *Node) closeGroup(g *group) {
	for _, addr := range g.addrs {
		n.path.ClearHop(addr, stats.DropNoMulticast)
	}
	g.addrs = nil
	n.detach(g)
	n.shutWay(&g.way, stats.DropNoMulticast)
}

func (n *Node) detach(g *group) {
	if !g.attached {
		return
	}
	g.attached = false
	if err := n.path.Detach(g.mgid, g.way.path.Vector.DLID); err != nil {
		n.Log.Warn("could not detach from a group", "group", g.mgid, "cause", err)
	}
}

func (n *Node) rejoinGroups() {
	for _, g := range n.groups.all {
		g.joined, g.way.finding = false, false
	}
	n.groups.unsettled = true
}

// stepGroups asks for the joins that are due, and returns when the next will be.
func (n *Node) stepGroups() time.Time {
	t := &n.groups
	if !t.unsettled && !deadline.Due(t.due, n.now) {
		return t.due
	}
	t.unsettled, t.due = false, time.Time{}
	for _, g := range slices.Clone(t.all) {
		if deadline.Due(g.due, n.now) {
			if !g.receive {
				n.leave(g)
				continue
			}
			g.joined, g.due = false, time.Time{}
		}
		t.due = deadline.Earliest(t.due, g.due)
		// The other groups take their parameters from the broadcast group.
		b := t.broadcast()
		if !g.joined && !g.way.finding && (g == b || b.joined && b.err == nil) {
			g.way.finding = true
			n.Subnet.Join(n.now, g.mgid, !g.receive)
		}
	}
	return t.due
}

func (n *Node) onJoin(ev subnet.Event) {
	t := &n.groups
	g := t.byMGID[ev.GID]
	if g == nil {
		return
	}
	g.joined, g.way.finding, t.unsettled = true, false, true
	err := ev.Err
	if err == nil {
		err = n.useGroup(g, ev)
	}
	switch {
	case err != nil:
		n.joinFailed(g, err)
	case g.receive:
		g.due = time.Time{}
	default:
		g.due = n.now.Add(sendOnlyLifetime)
	}
	if g.err != nil && err == nil {
		n.Log.Info("joined a multicast group after all", "group", g.mgid)
	}
	if g.err = err; err == nil && g == t.broadcast() {
		n.neighbours.Announce(n.now)
	}
}

func (n *Node) useGroup(g *group, ev subnet.Event) error {
	t := &n.groups
	switch {
	case g != t.broadcast():
	case !t.started:
		t.started, t.qkey = true, ev.QKey
		n.fail(n.path.StartDatagrams(ev.QKey))
	case t.qkey != ev.QKey:
		n.fail(fmt.Errorf("the link's Q_Key changed from %#x to %#x", t.qkey, ev.QKey))
	}
	if n.failure != nil {
		return n.failure
	}

	if g == t.broadcast() {
		t.mtu = ev.Path.MTU
	}
	lid := ev.Path.Vector.DLID
	if lid != g.way.path.Vector.DLID {
		n.detach(g)
	}
	old, err := n.openWay(&g.way, ev.Path, verbs.MulticastQPN)
	if err != nil {
		return err
	}
	for _, addr := range g.addrs {
		n.path.SetHop(addr, nil, g.way.to)
	}
	n.closeDestination(old)
	if g.receive && !g.attached {
		err = n.path.Attach(g.mgid, lid)
		g.attached = err == nil
	}
	return err
}

func (n *Node) joinFailed(g *group, cause error) {
	n.Stats.Count(stats.EventJoinFailed)
	if g.err == nil {
		n.Log.Warn("could not join a multicast group", "group", g.mgid, "cause", cause)
	}
	g.due = n.now.Add(rejoinPeriod)
	n.closeGroup(g)
	if g != n.groups.broadcast() {
		return
	}
	for _, other := range n.groups.all {
		if other.way.to == nil {
			n.closeGroup(other)
		}
	}
}
