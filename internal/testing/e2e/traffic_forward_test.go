//go:build lab

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

func TestForwarding(t *testing.T) {
	l := newFaultLab(t, "rdma_ucm")
	l.run(t, "MTU of each peer", lab.Linux61, keepsEachPeersMTU)
	l.run(t, "unreachable", lab.Linux61, reportsUnreachable)
	l.run(t, "source check", lab.Linux612, checksSources)
	l.run(t, "UDP segments", lab.Linux61, carriesUDPSegments)
	l.run(t, "onward", lab.Linux61, forwardsOnward)
	if lab.Soak() {
		l.run(t, "onward", lab.Linux612, forwardsOnward)
	}
}

func keepsEachPeersMTU(t *testing.T, a, small *subject) {
	large := &subject{Guest: small.AddNetns("large"), t: t, ip: "198.51.100.3"}
	large.launch(fmt.Sprintf("--listen %v:4756 --peer %s=%v", small.Addr(), a.ip, a.Addr()))
	meeting(byDualStackEntries).start(a, fmt.Sprintf("--peer %s=%v:4756", large.ip, small.Addr()), small, "--mtu 2044")
	large.awaitOpen()

	a.Run("ping -c 1 -W 5 -M dont -s 10000 %s", small.ip)
	a.Run("ping -c 1 -W 5 -M do -s 2016 %s", small.ip)
	a.expect(1, "ping -c 1 -W 5 -M do -s 2017 "+small.ip, "Frag needed and DF set (mtu = 2044)")
	a.expect(1, "ping -c 1 -W 5 -M do -s 1997 "+small.ipv6(), "Packet too big: mtu=2044")
	a.Run("ping -c 1 -W 5 -s 10000 %s", small.ipv6()) // the host has learned to fragment
	a.Run("ping -c 1 -W 5 -M do -s 65492 %s", large.ip)

	if c := a.daemon.Status().Counters; c.Events["fragmented"] != 1 || c.TxDrops["too_big"] != 2 {
		t.Errorf("want one packet fragmented and two too big: %v, %v", c.Events, c.TxDrops)
	}
	if got := [2]int{a.peerAt(small.ip).MTU, a.peerAt(large.ip).MTU}; got != [2]int{2044, 65520} {
		t.Errorf("the peers' MTUs are %v", got)
	}
	a.Transfer(small.Guest, small.ip, 1<<20)
}

func reportsUnreachable(t *testing.T, a, b *subject) {
	const nobody, nobodyIPv6, absent = "198.51.100.77", "2001:db8:a::77", "198.51.100.9"
	a.launch(fmt.Sprintf("%s --peer %s=192.0.2.9", byDualStackEntries(a, b), absent))
	a.awaitOpen()
	a.expect(1, "ping -c 1 -W 5 "+nobody, "Destination Host Unreachable")
	a.expect(1, "ping -c 1 -W 5 "+nobodyIPv6, "Address unreachable")
	for _, address := range []string{b.ip, absent} { // a host without the daemon, and no host
		a.expect(1, "ping -c 1 -W 10 "+address, "Destination Host Unreachable")
		peer := a.peerAt(address)
		t.Logf("%s: %s", address, peer.LastError)
		if peer.State != status.PeerDown || peer.LastError == "" {
			t.Errorf("want a peer that is down, and why: %+v", peer)
		}
	}

	const counter, flood, perSecond, burst = "IcmpInDestUnreachs", 450, 100, 50
	before, began := a.kernelCount(counter), time.Now()
	a.SendUDP(lab.UDP{To: nobody, Packets: flood}) // fewer than a TUN queue holds
	s := a.daemon.Await(settleTime, "counting each drop", func(s status.Status) bool { return s.Counters.TxDrops["no_peer"] == 2+flood })
	limit := burst + int(time.Since(began).Seconds()*perSecond)
	told, limited := a.kernelCount(counter)-before, int(s.Counters.Events["icmp_limited"])
	if told < burst || told > limit || told+limited != flood {
		t.Errorf("of %d packets, %d drew an error and %d were limited; want %d to %d errors", flood, told, limited, burst, limit)
	}
	if got := s.Counters.TxDrops["unreachable"]; got != 2 {
		t.Errorf("%d packets were dropped as unreachable, want 2", got)
	}
}

func checksSources(t *testing.T, a, b *subject) {
	const prefix, inside, outside = "203.0.113.0/25", "203.0.113.1", "203.0.113.129"
	const outsideIPv6, linkLocal = "2001:db8:b::1", "fe80::77"
	meeting(byDualStackEntries).start(a, fmt.Sprintf("--peer %s=%v", prefix, b.Addr()), b, "")
	a.expect(0, "ip route show dev ipoib0", prefix)
	for _, address := range []string{inside, outside, outsideIPv6, linkLocal + "/64"} {
		b.Run("ip address add %s dev ipoib0", address)
	}
	a.Reach(inside, afterPeerReturns)

	// One worker keeps them in order, so a forgery that got through would be among the first two.
	const allowedSize, forgedSize = 100, 1000
	receiver := a.ReceiveUDP(lab.UDP{Packets: 2})
	for _, u := range []lab.UDP{
		{From: outside, To: a.ip, Size: forgedSize},
		{From: outsideIPv6, To: a.ipv6(), Size: forgedSize},
		{From: inside, To: a.ip, Size: allowedSize},
		{From: linkLocal + "%ipoib0", To: a.ipv6(), Size: allowedSize},
	} {
		u.Packets = 1
		b.SendUDP(u).Wait(settleTime)
	}
	if got := receiver.Wait(afterPeerReturns); got.Bytes != 2*allowedSize {
		t.Errorf("received %+v, want only the two allowed packets", got)
	}
	if drops := a.daemon.Status().Counters.RxDrops; drops["spoofed_source"] != 2 {
		t.Errorf("want two drops as spoofed_source: %v", drops)
	}
}

// carriesUDPSegments sends trains of datagrams from a kernel that hands them over whole to one that
// cannot take them so, and back.
func carriesUDPSegments(t *testing.T, newer, older *subject) {
	const trains, segments, size = 5, 20, 1001
	for _, c := range []struct {
		flags string // of the older one
		cut   uint64 // trains that the newer one must cut up
	}{{"", 0}, {"--offload=false", trains}} {
		meeting(byDualStackEntries).start(newer, "", older, c.flags)
		for from, to := range map[*subject]*subject{newer: older, older: newer} {
			for _, address := range []string{to.ip, to.ipv6()} {
				from.Reach(address, afterPeerReturns)
				before := from.daemon.Status().Counters
				u := lab.UDP{To: address, Size: size, Segments: segments, Packets: trains * segments}
				if from == older && c.flags != "" {
					// Linux 6.1 segments UDP only for an interface that offloads checksums.
					if sent := from.SendUDP(u).Wait(afterPeerReturns); sent.Refused != trains {
						t.Errorf("%s %s: want every train refused by the kernel: %+v", address, c.flags, sent)
					}
					continue
				}
				receiver := to.ReceiveUDP(u)
				from.SendUDP(u)
				if got := receiver.Wait(afterPeerReturns); got.Bytes != trains*segments*size || got.Corrupt+got.Reordered > 0 {
					t.Errorf("%s %s: received %+v", address, c.flags, got)
				}
				receiver.Stop()
				after := from.daemon.Status().Counters
				if cut := after.Events["segmented"] - before.Events["segmented"]; from == newer && cut != c.cut {
					t.Errorf("%s %s: the sender cut up %d of %d trains", address, c.flags, cut, trains)
				}
			}
		}
		newer.daemon.Stop()
		older.daemon.Stop()
	}
}

// forwardsOnward sends through a router to a link without offloads, whose far end verifies every checksum.
func forwardsOnward(t *testing.T, a, router *subject) {
	far := &subject{Guest: router.AddNetns("far"), t: t}
	router.change("ip link add onward type veth peer name back netns far", "ip link del onward")
	router.change("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1", "sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0")
	router.Run("ethtool -K onward tx off && ip address add 203.0.113.1/24 dev onward && " +
		"ip address add 2001:db8:b::1/64 dev onward nodad && ip link set onward up")
	far.Run("ethtool -K back rx off && ip address add 203.0.113.2/24 dev back && ip address add 2001:db8:b::2/64 dev back nodad && " +
		"ip link set back up && ip route add default via 203.0.113.1 && ip route add default via 2001:db8:b::1")
	meeting(byDualStackEntries).start(a, fmt.Sprintf("--peer 203.0.113.0/24=%[1]v --peer 2001:db8:b::/64=%[1]v", router.Addr()), router, "")

	for _, address := range []string{"203.0.113.2", "2001:db8:b::2"} {
		a.Reach(address, settleTime)
		coalesced := func() uint64 { return a.daemon.Status().Counters.Events["coalesced"] }
		before := coalesced()
		lab.Eventually(t, settleTime, func() error { // so that packets of our making are among those verified
			a.Transfer(far.Guest, address, 2<<20)
			return atLeast("packets coalesced", coalesced()-before, 1)
		})
		u := lab.UDP{To: address, Size: 1001, Packets: 10}
		receiver := far.ReceiveUDP(u)
		a.SendUDP(u)
		if got := receiver.Wait(afterPeerReturns); got.Packets != u.Packets || got.Corrupt > 0 {
			t.Errorf("%s received %+v of %d datagrams", address, got, u.Packets)
		}
		receiver.Stop()
	}
	if bad := far.Run("nstat -as '*CsumErrors'"); strings.Contains(bad, "CsumErrors") {
		t.Errorf("the far end found bad checksums:\n%s", bad)
	}
	if peer := a.peerAt(router.ip); !slices.Contains(peer.Extensions, "offload") || peer.Sent.Bytes/peer.Sent.Packets <= 1500 {
		t.Errorf("the segments did not cross the fabric whole: %+v", peer)
	}
}

func TestTuningFlags(t *testing.T) {
	l := newFaultLab(t)
	l.run(t, "dscp with the native CM", lab.Linux61, l.marksPackets(byNativeCM))
	l.newer.Run("modprobe rdma_ucm")
	l.older.Run("modprobe rdma_ucm")
	l.run(t, "dscp with librdmacm", lab.Linux612, l.marksPackets(byDiscovery))
	l.run(t, "ack-timeout", lab.Linux61, l.waitsForAcknowledgement)
	l.run(t, "busy-poll", lab.Linux61, func(t *testing.T, a, b *subject) {
		meeting(byPeerEntry).start(a, "--busy-poll 500ms", b, "")
		a.Transfer(b.Guest, b.ip, 1<<20)
		a.awaitRest()
		before := a.cpuTime()
		b.Reach(a.ip, afterPeerReturns)
		lab.Eventually(t, afterPeerReturns, func() error {
			return atLeast("milliseconds spent after one packet", uint64((a.cpuTime() - before).Milliseconds()), 200)
		})
	})
}

func (l faultLab) marksPackets(meet meeting) func(t *testing.T, a, b *subject) {
	return func(t *testing.T, a, b *subject) {
		meet.start(a, "--dscp 26", b, "--dscp 26")
		capture := l.Capture()
		a.Reach(b.ip, afterPeerReturns)
		frames := dissect(t, capture.Stop(t))
		for _, s := range []*subject{a, b} {
			sender := newMember(t, s.Guest)
			for _, opcode := range []lab.Opcode{lab.SendOnly, lab.SendDatagram} {
				sender.sent(frames, dissection{"bth.opcode": fmt.Sprint(opcode)})
			}
		}
		for _, f := range frames {
			// The first value is the outer header's. The kernel's CM marks its own messages.
			dscp, _, _ := strings.Cut(f["ipv6.tclass.dscp"], ",")
			if f["bth.opcode"] != "" && f["mad.transactionid"] == "" && dscp != "26" {
				t.Errorf("want DSCP 26: %v", f)
			}
		}
	}
}

func (l faultLab) waitsForAcknowledgement(t *testing.T, a, b *subject) {
	const timeout = 4096 << 18 * time.Nanosecond // four times the default
	meeting(byPeerEntry).start(a, "--ack-timeout 18 --stall-timeout 1m --keepalive 1h", b, "")
	a.Reach(b.ip, afterPeerReturns)
	const size, lostTries = 3000, 2
	tries := make(chan time.Time, lostTries+1)
	l.SetFilter(func(f lab.Frame) bool {
		if f.From != a.N || len(f.Data) < size || len(tries) > lostTries {
			return true
		}
		tries <- time.Now()
		return len(tries) > lostTries
	})
	a.Run("ping -c 1 -W 20 -s %d %s", size, b.ip)
	if len(tries) <= lostTries {
		t.Fatalf("the switch saw %d tries", len(tries))
	}
	<-tries // its timer may have been running for an earlier packet
	second := <-tries
	if gap := (<-tries).Sub(second); gap < timeout*3/4 {
		t.Errorf("a lost packet was sent again after %v, want about %v", gap, timeout)
	}
}
