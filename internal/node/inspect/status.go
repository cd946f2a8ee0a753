package node

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ipoibd/datapath"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
	"ipoibd/internal/wire"
)

// Status describes the link, with its peers if asked, and says what is wrong with it.
// A peer that is down is no fault of this node's.
func (n *Node) Status(now time.Time, peers bool) (link status.Link, problems []string) {
	plan := n.path.Plan()
	posted, inUse := n.path.Usage()
	link = status.Link{
		Device: n.Device.Attr().Name, Port: n.Binding.Port, LinkLayer: "roce",
		GID: n.Binding.GID.GID.String(), QPN: uint32(n.path.QPN()),
		ReceiveMode: receiveMode(plan), Workers: len(n.Queues), Discovery: n.neighbours != nil,
		Connections: n.conns.Connections(),
		Buffers: status.Buffers{
			LockedBytes:  plan.Bytes,
			ReceiveTotal: plan.ReceiveTotal(), ReceivePosted: posted,
			SendTotal: plan.SendTotal(), SendInUse: inUse,
		},
		Groups: []status.Group{}, Peers: []status.Peer{},
	}
	if n.Binding.Attr.InfiniBand {
		link.LinkLayer = "infiniband"
	}
	if n.neighbours != nil {
		link.Neighbours = n.neighbours.Len()
		link.Groups, problems = n.groupStatus()
		if to := n.groups.broadcast().way.to; to != nil {
			link.DatagramMTU = to.MTU()
		}
	}
	if peers {
		for _, p := range slices.Concat(n.peers.static, n.peers.learned) {
			link.Peers = append(link.Peers, n.peerStatus(now, p))
		}
	}
	return link, problems
}

func receiveMode(plan datapath.Plan) string {
	if plan.SRQ {
		return "srq"
	}
	return "rings"
}

func (n *Node) groupStatus() (groups []status.Group, problems []string) {
	for _, g := range n.groups.all {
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
	if problems == nil && n.groups.broadcast().way.to == nil {
		problems = append(problems, "the broadcast group is not joined yet: on InfiniBand, check the subnet manager")
	}
	return groups, problems
}

func (n *Node) peerStatus(now time.Time, p *peer) status.Peer {
	info := n.conns.Peer(p.id)
	s := status.Peer{
		Name: p.name, Static: p.isStatic(), Prefixes: append([]netip.Prefix{}, p.prefixes...),
		State: info.State, Transport: "rc", MTU: info.Terms.MTU, Extensions: []string{},
		AgeSeconds: now.Sub(info.Since).Seconds(), Outbound: info.Outbound, Inbound: info.Inbound,
		Sent: traffic(&p.datapath.Flow.Sent), Received: traffic(&p.datapath.Flow.Received),
	}
	for _, addr := range p.addrs {
		s.Prefixes = append(s.Prefixes, netip.PrefixFrom(addr, addr.BitLen()))
	}
	if p.way.to != nil && !n.connects(p) {
		s.Transport, s.MTU = "ud", p.way.to.MTU()
		if s.State == status.PeerIdle && len(p.addrs) > 0 {
			s.State = status.PeerUp // datagrams need no more than its answer to ARP
		}
	}
	if info.Terms.Features.Has(wire.FeatureOffload) {
		s.Extensions = append(s.Extensions, "offload")
	}
	if info.Terms.Features.Has(wire.FeatureBatch) {
		s.Extensions = append(s.Extensions, "batch")
	}
	if info.LastError != nil {
		s.LastError = info.LastError.Error()
	}
	return s
}

func traffic(t *stats.Traffic) status.Traffic {
	return status.Traffic{Packets: t.Packets.Load(), Bytes: t.Bytes.Load()}
}
