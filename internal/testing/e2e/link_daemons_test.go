//go:build lab

package e2e

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

func TestLinkOfDaemons(t *testing.T) {
	l := newLinkLab(t)
	for _, cm := range []string{"native", "rdmacm"} {
		l.run(t, cm, func(t *testing.T, a, b, c *member) {
			joinAll("--cm "+cm, a, b)
			exchange(a, b, bigPacket)
			a.expectPeer(b, "rc", 65520)

			joinAll("--cm "+cm, c)
			a.pingWhole(c, bigPacket)
			c.pingWhole(b, bigPacket)

			if cm == "rdmacm" || lab.Soak() { // the connection manager has no part in these
				followsRoutes(a, b, c)
				followsAddresses(t, a, b, c)
				followsMemberships(t, a, b)
			}
		})
		l.run(t, cm+" on a 1500-byte underlay", func(t *testing.T, a, b, _ *member) { smallUnderlay(t, a, b, "--cm "+cm) })
	}
	l.run(t, "rdmacm with native", mixedManagers)
}

func TestLinkKeepsOthersOut(t *testing.T) {
	l := newLinkLab(t)
	for i, cm := range []string{"--cm native", "--cm rdmacm"} {
		for j, key := range []string{"--qkey 0x1234", "--pkey 0x8001"} {
			if lab.Soak() || i == j {
				l.run(t, cm+" "+key, func(t *testing.T, a, b, c *member) { separateOverlays(t, a, b, c, cm, key) })
			}
		}
	}
	l.run(t, "allow", allowCoversDatagrams)
	l.run(t, "peer entries win", peerEntriesWin)
	l.run(t, "failed join", failedJoin)
	l.run(t, "ib_cm is loaded", func(t *testing.T, a, _, _ *member) {
		a.Run("modprobe rdma_ucm")
		out, err := a.LaunchDaemon("--cm native").Wait(settleTime)
		for _, want := range []string{"ib_cm is loaded", "rmmod rdma_ucm rdma_cm ib_cm", "NFS over RDMA", "--cm rdmacm"} {
			if err == nil || !strings.Contains(out, want) || strings.Count(out, "\n") != 1 {
				t.Fatalf("want a failure and one line with %q, got %v: %s", want, err, out)
			}
		}
		a.Run("rmmod rdma_ucm rdma_cm ib_cm")
		a.StartDaemon("--cm native")
	})
}

// followsRoutes sends from a, and from a host behind it, to a network behind b and then behind c.
func followsRoutes(a, b, c *member) {
	const far, far6 = "203.0.113.1", "2001:db8:1::1"
	a.t.Cleanup(func() { a.Run("ip link del behind; ip netns del behind; echo 0 >/proc/sys/net/ipv4/ip_forward") })
	behind := a.AddNetns("behind")
	a.Run("modprobe veth && ip link add behind up type veth peer eth0 netns behind && " +
		"ip address add 203.0.113.129/25 dev behind && echo 1 >/proc/sys/net/ipv4/ip_forward")
	behind.Run("ip link set eth0 up && ip address add 203.0.113.130/25 dev eth0 && ip route add default via 203.0.113.129")
	for _, gateway := range []*member{b, c} {
		gateway.Run("ip address add %s dev lo && ip address add %s dev lo && ip route add 203.0.113.128/25 via %s", far, far6, a.ip)
		a.Run("ip route replace 203.0.113.0/25 via %s && ip route replace 2001:db8:1::/48 via %s", gateway.ip, gateway.ip6)
		a.Reach(far, afterPeerReturns)
		a.Reach(far6, afterPeerReturns)
		behind.Transfer(gateway.Guest, far, 256<<10)
		gateway.Run("ip address del %s/32 dev lo && ip address del %s/128 dev lo", far, far6)
	}
}

// followsAddresses adds addresses to b, moves them to c, and then gives them to both.
func followsAddresses(t *testing.T, a, b, c *member) {
	const roaming, roaming6 = "198.51.100.77", "2001:db8::77"
	const change = "ip address %s " + roaming + "/24 dev ipoib0 && ip address %[1]s " + roaming6 + "/64 dev ipoib0"
	b.Run(change, "add")
	a.Reach(roaming, afterPeerReturns)
	a.Reach(roaming6, afterPeerReturns)

	b.Run(change, "del")
	c.Run(change, "add")
	t.Logf("a moved address was reached after %v", a.Reach(roaming, afterPeerReturns)+a.Reach(roaming6, afterPeerReturns))

	b.Run(change, "add")
	for _, m := range []*member{b, c} {
		for _, address := range []string{roaming, roaming6} {
			m.daemon.AwaitOutput(`another node uses it too" address=`+address, afterPeerReturns)
		}
	}
}

// followsMemberships judges by the groups that b's Ethernet interface has joined.
func followsMemberships(t *testing.T, a, b *member) {
	for group, mgid := range map[string]string{"233.252.0.9": "ff12:401b:ffff::9fc:9", "ff05::db8:0:9": "ff12:601b:ffff::db8:0:9"} {
		await := func(want bool) {
			t.Helper()
			lab.Eventually(t, afterPeerReturns, func() error {
				listed := hex.EncodeToString(netip.MustParseAddr(mgid).AsSlice())
				if strings.Contains(b.ReadFile("/proc/net/igmp6"), listed) != want {
					return fmt.Errorf("membership of %s for %s is not %v", mgid, group, want)
				}
				return nil
			})
		}
		await(false)
		listener := b.ReceiveUDP(lab.UDP{To: group, Interface: b.device, Port: b.lastPort + 1000})
		await(true)
		a.sendsTo(b, group, 1000)
		listener.Stop()
		await(false)
	}
	a.sendsTo(b, "255.255.255.255", 1000)
}

// smallUnderlay has datagrams of 1020 bytes, fewer than IPv6 requires of a link.
func smallUnderlay(t *testing.T, a, b *member, flags string) {
	for _, m := range []*member{a, b} {
		m.alter("ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000")
	}
	joinAll(flags, a, b)
	a.pingWhole(b, bigPacket)
	a.Transfer(b.Guest, b.ip6, 256<<10)

	a.sendsTo(b, "ff05::db8:0:1", 1280-48)
	a.sendsTo(b, "ff05::db8:0:1", 3000)                                                                       // the host fragments these, once it has been told to
	a.SendUDP(lab.UDP{To: "233.252.0.1", Interface: a.device, Size: 3000, Packets: 1}).Wait(afterPeerReturns) // with DF
	a.alter("echo 1 >/proc/sys/net/ipv4/ip_no_pmtu_disc", "echo 0 >/proc/sys/net/ipv4/ip_no_pmtu_disc")
	a.sendsTo(b, "233.252.0.1", 3000)

	s := a.daemon.Status()
	if s.DatagramMTU != 1020 || s.Counters.Events["fragmented"] == 0 || s.Counters.TxDrops["multicast_too_big"] < 2 {
		t.Errorf("datagram MTU %d, events %v, drops %v", s.DatagramMTU, s.Counters.Events, s.Counters.TxDrops)
	}
}

func mixedManagers(t *testing.T, a, b, _ *member) {
	a.join("--cm rdmacm")
	b.join("--cm native")
	awaitMembers(a, b)
	exchange(a, b, datagramMTU)
	a.expectPeer(b, "ud", datagramMTU)
	b.expectPeer(a, "ud", datagramMTU)
	for _, address := range []string{b.ip, b.ip6} { // TCP has drawn a "too big" for each
		if route := a.Run("ip route get %s", address); !strings.Contains(route, fmt.Sprint("mtu ", datagramMTU)) {
			t.Errorf("the host has not learned its neighbour's MTU: %s", route)
		}
	}

	// No connection breaks to tell a of the new queue pair.
	b.daemon.Kill()
	b.daemon = b.daemon.Again()
	b.awaitOpen()
	t.Logf("a restarted datagram neighbour was reached after %v", reachEachOther(a, b))

	for _, m := range []*member{a, b} {
		m.daemon.Stop()
		m.alter("ip link set eth0 mtu 1500", "ip link set eth0 mtu 9000")
		m.daemon = m.daemon.Again()
	}
	awaitMembers(a, b)
	a.Run("ping -c1 -W5 -M do -s %d %s", 1280-48, b.ip6)
	b.Transfer(a.Guest, a.ip6, 256<<10)
}

// separateOverlays gives b's addresses to c as well, on another overlay.
func separateOverlays(t *testing.T, a, b, c *member, flags, key string) {
	own := c.ip
	c.ip, c.ip6 = b.ip, b.ip6
	c.join(fmt.Sprintf("%s --address %s/24", flags, own))
	joinAll(flags+" "+key, a, b)
	c.awaitOpen()
	reachEachOther(a, b)
	a.sendsTo(b, "198.51.100.255", 1000)
	a.expectUnreachable(own)
	c.expectUnreachable(a.ip6)
	if out, err := c.Try("ping -c1 -w1 -L ff02::1%%ipoib0"); err == nil {
		t.Errorf("a node alone on its overlay got an answer: %s", out)
	}
	if s := c.daemon.Status(); s.Counters.Received.Packets != 0 || s.Counters.Events["duplicate_address"] != 0 {
		t.Errorf("the other overlay was heard: %+v", s.Counters)
	}
}

func allowCoversDatagrams(t *testing.T, a, friend, stranger *member) {
	a.join(fmt.Sprintf("--cm rdmacm --allow %v/128", friend.LinkLocal()))
	joinAll("--cm rdmacm", friend, stranger)
	a.awaitOpen()
	reachEachOther(friend, a)

	broadcast := lab.UDP{To: "198.51.100.255", Port: 5002, Interface: "ipoib0", Size: 100, Interval: 100 * time.Millisecond}
	refusing, hearing := a.ReceiveUDP(broadcast), friend.ReceiveUDP(broadcast)
	stranger.SendUDP(broadcast)
	stranger.expectUnreachable(a.ip, a.ip6)
	if refused, heard := refusing.Stop(), hearing.Stop(); refused.Packets != 0 || heard.Packets == 0 {
		t.Errorf("of the stranger's broadcasts, %d passed --allow and %d reached a node without it", refused.Packets, heard.Packets)
	}
	if s := a.daemon.Status(); s.Counters.RxDrops["not_allowed"] == 0 || len(s.Peers) != 1 {
		t.Errorf("drops %v, peers %+v", s.Counters.RxDrops, s.Peers)
	}
	for _, p := range stranger.daemon.Status().Peers {
		if strings.Contains(fmt.Sprint(p.Prefixes), a.ip+"/") && p.State == status.PeerUp {
			t.Errorf("the stranger got through: %+v", p)
		}
	}
}

// peerEntriesWin has an allowed node announce the address of a configured peer.
func peerEntriesWin(t *testing.T, a, b, rival *member) {
	entry := "--cm rdmacm --discovery on --allow fe80::/10 --peer %s=[%v%%eth0]"
	a.join(fmt.Sprintf(entry, b.ip, b.LinkLocal()))
	b.join(fmt.Sprintf(entry, a.ip, a.LinkLocal()))
	joinAll("--cm rdmacm", rival)
	awaitMembers(a, b)
	a.Reach(b.ip, afterPeerReturns)
	a.Reach(rival.ip, afterPeerReturns)

	rival.Run("ip address add %s/24 dev ipoib0", b.ip)
	b.daemon.AwaitOutput("duplicate address", afterPeerReturns) // so a has heard the claim too
	flow := lab.UDP{To: b.ip, Packets: 20, Size: 1000, Interval: 20 * time.Millisecond}
	meant, misled := b.ReceiveUDP(flow), rival.ReceiveUDP(flow)
	a.SendUDP(flow)
	if got := meant.Wait(afterPeerReturns); got.Packets != flow.Packets {
		t.Errorf("the configured peer got %+v", got)
	}
	if got := misled.Stop(); got.Packets != 0 {
		t.Errorf("%d packets for a --peer went to the node that claimed its address", got.Packets)
	}
}

// failedJoin leaves the kernel no memory for a socket's memberships.
func failedJoin(t *testing.T, a, b, _ *member) {
	const limit = "/proc/sys/net/core/optmem_max"
	restore := fmt.Sprintf("echo %s >%s", strings.TrimSpace(a.ReadFile(limit)), limit)
	a.alter("echo 1 >"+limit, restore)
	joinAll("--cm native", a, b)
	a.daemon.AwaitOutput("could not join a multicast group", afterPeerReturns)
	s := a.daemon.Status()
	if s.Healthy || !slices.ContainsFunc(s.Groups, func(g status.Group) bool { return g.State == "failed" && g.Error != "" }) {
		t.Errorf("healthy: %v, with groups %+v", s.Healthy, s.Groups)
	}
	a.Run("%s", restore)
	a.daemon.AwaitReady()
	reachEachOther(b, a)
}
