package node

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"ipoibd/cm"
	"ipoibd/datapath"
	"ipoibd/internal/deadline"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
	"ipoibd/internal/wire"
)

// maxPings bounds the probes that wait for an answer.
const maxPings = 64

// ping is one probe of the RDMA path to a peer, which bypasses the TUN device.
type ping struct {
	addr     netip.Addr // invalid if the peer was named otherwise
	peer     *peer      // nil while addr is being resolved
	size     int
	timeout  time.Duration
	deadline time.Time
	done     func(status.Echo, error) // nil once called

	demanded bool
	echo     wire.EchoID // zero for a probe by ARP or ND
	sentAt   time.Time
}

func (p *ping) fail(cause error) { p.finish(status.Echo{}, cause) }

func (p *ping) finish(echo status.Echo, err error) {
	if done := p.done; done != nil {
		p.done = nil
		done(echo, err)
	}
}

// Ping probes a peer, named by an overlay address, an underlay address or as status names it.
// done is called once, from Ping, Step or Close.
func (n *Node) Ping(now time.Time, name string, size int, timeout time.Duration, done func(status.Echo, error)) {
	n.now = now
	p := &ping{size: max(size, wire.MinEchoSize), timeout: timeout, deadline: now.Add(timeout), done: done}
	p.peer, p.addr = n.findPeer(name)
	switch {
	case len(n.pings) == maxPings:
		p.fail(fmt.Errorf("%d probes are already waiting: try again when they have ended", maxPings))
	case p.peer == nil && (!p.addr.IsValid() || p.addr.IsMulticast() || n.neighbours == nil):
		p.fail(fmt.Errorf("no peer is known as %q: ipoibd status lists them", name))
	default:
		n.pings = append(n.pings, p)
		if p.peer == nil {
			n.neighbours.Resolve(now, p.addr, netip.Addr{})
		}
	}
}

// findPeer returns the peer with a name, or else the address to resolve.
func (n *Node) findPeer(name string) (*peer, netip.Addr) {
	for _, p := range slices.Concat(n.peers.static, n.peers.learned) {
		if p.name == name {
			return p, netip.Addr{}
		}
	}
	addr, err := netip.ParseAddr(name)
	if err != nil {
		return nil, netip.Addr{}
	}
	addr = addr.WithZone("").Unmap()
	if entries := n.peers.byHost[addr]; entries != nil {
		return entries[0], netip.Addr{}
	}
	if p, found := n.routes.Static.Lookup(addr); found {
		return n.peers.byID[cm.PeerID(p.Tag)], netip.Addr{}
	}
	return nil, addr
}

func (n *Node) stepPings() (next time.Time) {
	n.pings = slices.DeleteFunc(n.pings, func(p *ping) bool {
		if h := n.hops[p.addr]; p.sentAt.IsZero() && h != nil && !h.lost && h.peer.way.to != nil {
			p.peer = h.peer
		}
		switch {
		case p.done == nil:
		case p.peer != nil && n.peers.byID[p.peer.id] == nil:
			p.fail(errors.New("the peer was removed"))
		case !n.now.Before(p.deadline):
			p.fail(n.explainSilence(p))
		case p.peer != nil && p.sentAt.IsZero():
			n.sendPing(p)
		}
		if p.done != nil {
			next = deadline.Earliest(next, p.deadline)
		}
		return p.done == nil
	})
	return next
}

// sendPing sends an echo once there is a connection, whose terms say whether the peer has one.
func (n *Node) sendPing(p *ping) {
	info, connects := n.conns.Peer(p.peer.id), n.connects(p.peer)
	switch {
	case connects && info.Outbound == 0:
		if !p.demanded {
			p.demanded = true
			n.conns.Demand(n.now, p.peer.id, 0)
		}
	case connects && info.Terms.Features.Has(wire.FeatureProbe):
		if p.size > info.Terms.MTU {
			p.fail(fmt.Errorf("%d bytes exceed the MTU of %d agreed with %s: lower --size", p.size, info.Terms.MTU, p.peer.name))
			return
		}
		n.lastEcho++
		p.echo, p.sentAt = n.lastEcho, n.now
		n.path.SendFrame(p.peer.datapath, wire.EchoFrame(wire.KindEchoRequest, p.echo, p.size))
	case len(p.peer.addrs) > 0:
		if !p.addr.IsValid() {
			p.addr = p.peer.addrs[0]
		}
		p.sentAt = n.now
		n.neighbours.Revalidate(n.now, p.addr)
	default:
		p.fail(fmt.Errorf("%s does not run ipoibd, and has no known address to ask for", p.peer.name))
	}
}

func (n *Node) explainSilence(p *ping) error {
	if p.peer == nil {
		return fmt.Errorf("nobody on the link answered for %v within %v", p.addr, p.timeout)
	}
	silence := fmt.Errorf("no answer from %s within %v", p.peer.name, p.timeout)
	info := n.conns.Peer(p.peer.id)
	switch {
	case p.echo != 0 && p.size > n.Binding.Attr.MTU.Bytes()/2:
		return fmt.Errorf("%w: if a small --size gets one, the fabric drops full-sized packets, so compare the underlay MTUs", silence)
	case p.echo != 0 && info.State == status.PeerUp:
		return fmt.Errorf("%w: it is connected, so it may be frozen or unable to connect back", silence)
	case info.LastError != nil:
		return fmt.Errorf("%w: %w", silence, info.LastError)
	}
	return silence
}

func (n *Node) onEcho(ev datapath.Event) {
	if ev.EchoKind == wire.KindEchoRequest {
		n.path.SendFrame(ev.Peer, wire.EchoFrame(wire.KindEchoReply, ev.EchoID, ev.EchoSize))
		return
	}
	i := slices.IndexFunc(n.pings, func(p *ping) bool { return p.echo != 0 && p.echo == ev.EchoID })
	if i < 0 {
		n.Stats.RxDrops[stats.DropStale].Add(1)
		return
	}
	n.answerPing(n.pings[i], "rc", ev.EchoSize)
}

func (n *Node) onNeighbourAnswer(addr netip.Addr) {
	for _, p := range n.pings {
		if p.addr == addr && p.echo == 0 && !p.sentAt.IsZero() {
			n.answerPing(p, "ud", 0)
		}
	}
}

func (n *Node) answerPing(p *ping, via string, bytes int) {
	p.finish(status.Echo{Peer: p.peer.name, Via: via, Bytes: bytes, RTTSeconds: n.now.Sub(p.sentAt).Seconds()}, nil)
}

func (n *Node) failPings(addr netip.Addr, cause error) {
	for _, p := range n.pings {
		if p.addr == addr {
			p.fail(cause)
		}
	}
}
