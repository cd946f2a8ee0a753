package node

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/deadline"
	"ipoibd/internal/host"
	"ipoibd/internal/node/paths"
	"ipoibd/internal/wire"
)

// cluster is a rig too large to step every node for each event.
type cluster struct {
	*rig
	due []time.Time // by member
}

// newCluster starts nodes that have IPv4 and IPv6 addresses, and that each listen to a group of their own.
func newCluster(t *testing.T, nodes int) *cluster {
	c := &cluster{rig: newRig(t), due: make([]time.Time, nodes)}
	cfg := discovering(config.RDMACM)
	cfg.Memory, cfg.MaxConnections, cfg.Keepalive = 2<<20, 8, 0
	for i := range nodes {
		m := c.add(infiniBandPort, cfg)
		high, low := byte((i+1)>>8), byte(i+1)
		m.addr = netip.AddrFrom4([4]byte{198, 18, high, low})
		ipv6 := netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 14: high, 15: low})
		m.SetHost(c.fabric.Now(), host.State{
			Addresses: []netip.Prefix{netip.PrefixFrom(m.addr, 16), netip.PrefixFrom(ipv6, 64)},
			Groups:    []netip.Addr{netip.AddrFrom4([4]byte{239, 255, high, low})},
		})
		m.adapter.OnWake(func() { c.wake(i) })
		m.adapter.SetCable(false) // a million announcements would only make the test slow
		c.wake(i)
	}
	c.run(3 * time.Second)
	for _, m := range c.members {
		m.adapter.SetCable(true)
	}
	return c
}

func (c *cluster) wake(i int) { c.due[i] = time.Unix(1, 0) }

func (c *cluster) run(d time.Duration) {
	for end := c.fabric.Now().Add(d); c.fabric.Now().Before(end); {
		now := c.fabric.Advance(5 * time.Millisecond)
		for i, m := range c.members {
			for deadline.Due(c.due[i], now) {
				c.due[i] = time.Time{}
				next := m.step()
				c.due[i] = deadline.Earliest(c.due[i], next)
			}
		}
	}
}

// neighbour returns the member that is distance after member i, in a ring.
func (c *cluster) neighbour(i, distance int) *member {
	return c.members[(i+distance+len(c.members))%len(c.members)]
}

// introduce has each node send ARP to one other, directly.
func (c *cluster) introduce(distance int) {
	for i, m := range c.members {
		other := c.neighbour(i, distance)
		request := wire.ARP{
			Sender: wire.LinkAddr{GID: m.Binding.GID.GID, QPN: m.path.QPN()}, Advert: wire.Advert{Port: config.DefaultPort},
			SenderIP: m.addr, TargetIP: other.addr,
		}
		link{m.Node}.Send(wire.LinkAddr{GID: other.Binding.GID.GID, QPN: other.path.QPN()}, wire.TypeARP, request.Bytes())
		c.wake(i)
	}
	c.run(20 * time.Millisecond)
}

// requestsIn runs for some steps of 100 ms, and returns how many paths were asked for in each.
func (c *cluster) requestsIn(steps int) (counts []uint64, total uint64) {
	sum := func() (n uint64) {
		for _, m := range c.members {
			n += m.pathRequests()
		}
		return n
	}
	start := sum()
	for range steps {
		c.run(100 * time.Millisecond)
		counts = append(counts, sum()-start-total)
		total += counts[len(counts)-1]
	}
	return counts, total
}

func TestAThousandNodesSpareTheFabric(t *testing.T) {
	const nodes, known, used = 1000, 10, 4
	c := newCluster(t, nodes)

	groups := map[string]bool{}
	for _, m := range c.members {
		link, problems := m.status()
		for _, g := range link.Groups {
			groups[g.MGID] = true
		}
		if problems != "" || len(link.Groups) != 2 {
			t.Fatalf("a node is in %v, with problems %q", link.Groups, problems)
		}
	}
	if len(groups) != 1+wire.ApartGroups {
		t.Errorf("the fabric has %d groups", len(groups))
	}

	for distance := 1; distance <= known/2; distance++ {
		c.introduce(distance)
		c.introduce(-distance)
	}
	if n := len(c.members[0].hops); n != known {
		t.Fatalf("a node knows %d others", n)
	}

	c.fabric.ChangeSM()
	if _, total := c.requestsIn(20); total != 0 {
		t.Errorf("%d paths were asked for that nothing needed", total)
	}

	// At the same moment, every node starts to send to several others.
	for i, m := range c.members {
		for distance := 1; distance <= used; distance++ {
			m.send(c.neighbour(i, distance).addr, 100)
		}
		c.wake(i)
	}
	counts, total := c.requestsIn(1)
	for _, m := range c.members {
		if n := len(m.queue.Received()); n != used {
			t.Fatalf("after 100 ms a node has %d packets: they waited for the manager", n)
		}
	}
	later, more := c.requestsIn(int(2 * used * paths.RefreshGap / (100 * time.Millisecond)))
	peak := 10 * slices.Max(append(counts, later...))
	t.Logf("%d nodes knew %d paths and needed %d: they asked for %d, at most %d a second",
		nodes, nodes*known, nodes*used, total+more, peak)
	if limit := uint64(1.5 * nodes * float64(time.Second) / float64(paths.RefreshGap)); total+more != nodes*used || peak > limit {
		t.Errorf("want %d requests, at most %d a second", nodes*used, limit)
	}
}
