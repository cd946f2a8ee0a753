package inspect

import (
	"net/netip"
	"time"

	"ipoibd/datapath"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
	"ipoibd/internal/wire"
)

// Status describes the link, with its peers if asked, and says what is wrong with it.
// A peer that is down is no fault of this node's.
func (in *Inspector) Status(now time.Time, peers bool) (link status.Link, problems []string) {
	n := &in.node
	plan := n.Path.Plan()
	posted, inUse := n.Path.Usage()
	link = status.Link{
		Device: n.Device.Attr().Name, Port: n.Binding.Port, LinkLayer: "roce",
		GID: n.Binding.GID.GID.String(), QPN: uint32(n.Path.QPN()),
		ReceiveMode: ReceiveMode(plan), Workers: len(n.Path.Workers()), Discovery: n.Neighbours != nil,
		Connections: n.Conns.Connections(),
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
	if link.Discovery {
		link.Neighbours, link.DatagramMTU = n.Neighbours.Len(), n.Groups.MTU()
		link.Groups, problems = n.Groups.Status()
		if problem := n.Manager.Problem(); problem != "" {
			problems = append(problems, problem)
		}
	}
	if peers {
		for _, p := range n.Peers.All() {
			link.Peers = append(link.Peers, in.peerStatus(now, p))
		}
	}
	return link, problems
}

// ReceiveMode names a plan's kind of receive queue, for status and the log.
func ReceiveMode(plan datapath.Plan) string {
	if plan.SRQ {
		return "srq"
	}
	return "rings"
}

func (in *Inspector) peerStatus(now time.Time, p Peer) status.Peer {
	info := in.node.Conns.Peer(p.ID)
	s := status.Peer{
		Name: p.Name, Static: p.Static, Prefixes: append([]netip.Prefix{}, p.Prefixes...),
		State: info.State, Transport: "rc", MTU: info.Terms.MTU, Extensions: []string{},
		AgeSeconds: now.Sub(info.Since).Seconds(), Outbound: info.Outbound, Inbound: info.Inbound,
		Sent: traffic(&p.Datapath.Flow.Sent), Received: traffic(&p.Datapath.Flow.Received),
	}
	for _, addr := range p.Addrs {
		s.Prefixes = append(s.Prefixes, netip.PrefixFrom(addr, addr.BitLen()))
	}
	if p.Datagrams != nil && !p.Connects {
		s.Transport, s.MTU = "ud", p.Datagrams.MTU()
		if s.State == status.PeerIdle && len(p.Addrs) > 0 {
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
