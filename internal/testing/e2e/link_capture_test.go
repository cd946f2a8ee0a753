//go:build lab

package e2e

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"ipoibd/internal/testing/lab"
)

// dissection is one frame as tshark sees it: the values of some fields, by name.
type dissection map[string]string

// dissect has tshark decode a capture, and fails the test if it finds anything malformed.
func dissect(t *testing.T, pcap string) (frames []dissection) {
	t.Helper()
	fields := strings.Fields(`_ws.malformed eth.src ipv6.tclass.dscp infiniband.bth.opcode infiniband.bth.p_key infiniband.bth.destqp infiniband.deth.q_key
		arp.hw.type arp.hw.size arp.opcode arp.src.hw arp.src.proto_ipv4 arp.dst.proto_ipv4
		icmpv6.type icmpv6.checksum.status icmpv6.opt.type icmpv6.opt.linkaddr icmpv6.nd.ns.target_address
		icmpv6.nd.na.target_address icmpv6.nd.na.flag.r icmpv6.nd.na.flag.s infiniband.mad.transactionid`)
	for _, field := range strings.Fields(`req req.serviceid req.transpsvctype req.remoteresptout req.maxcmretr req.srq
		req.pkey req.prim_localgid req.prim_remotegid req.private rep rep.remotecommid rep.rnrretrcount rep.srq rep.private
		rtu.localcommid rtu.remotecommid dreq.localcommid dreq.remotecommid drsp.localcommid drsp.remotecommid`) {
		fields = append(fields, "infiniband.cm."+field)
	}
	// The dissector of RPC over RDMA guesses that some short messages are its own, and then calls them malformed.
	args := []string{"-n", "-r", pcap, "--disable-protocol", "rpcordma", "-T", "fields"}
	for _, field := range fields {
		args = append(args, "-e", field)
	}
	out, err := lab.Tool(t, "tshark", args...).Output()
	if err != nil {
		t.Fatalf("tshark: %v", err)
	}
	for line := range strings.Lines(string(out)) {
		frame := dissection{}
		for i, value := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			if value != "" {
				frame[strings.TrimPrefix(strings.TrimPrefix(fields[i], "infiniband."), "cm.")] = value
			}
		}
		if frame["_ws.malformed"] != "" {
			t.Errorf("frame %d is malformed: %v", len(frames)+1, frame)
		}
		frames = append(frames, frame)
	}
	return frames
}

// sent returns the member's first frame that has the wanted values. One that ends in * is a prefix.
func (m *member) sent(frames []dissection, want dissection) dissection {
	m.t.Helper()
	frames = slices.DeleteFunc(slices.Clone(frames), func(f dissection) bool { return f["eth.src"] != m.MAC().String() })
	i := slices.IndexFunc(frames, func(f dissection) bool {
		for field, value := range want {
			prefix, open := strings.CutSuffix(value, "*")
			if got, ok := f[field]; !ok || got != value && (!open || !strings.HasPrefix(got, prefix)) {
				return false
			}
		}
		return true
	})
	if i < 0 {
		m.t.Fatalf("%v sent no frame with %v, only\n%s", m.Guest, want,
			strings.ReplaceAll(fmt.Sprint(slices.CompactFunc(frames, maps.Equal)), "] ", "]\n"))
	}
	return frames[i]
}

// expectResolution checks the member's ARP and ND messages: those that ask for one peer, and those that answer.
func (m *member) expectResolution(frames []dissection, asked *member, flags byte, qpn uint32) {
	m.t.Helper()
	link := fmt.Sprintf("%02x%06x%x", flags, qpn, m.LinkLocal().AsSlice())
	m.sent(frames, dissection{
		"bth.destqp": "0xffffff", "bth.p_key": "65535", "deth.q_key": "0x0000000000000b1b", "arp.hw.type": "32",
		"arp.hw.size": "20", "arp.opcode": "1", "arp.src.hw": link, "arp.src.proto_ipv4": m.ip, "arp.dst.proto_ipv4": asked.ip,
	})
	m.sent(frames, dissection{"arp.opcode": "2", "arp.src.hw": link, "arp.src.proto_ipv4": m.ip})
	m.sent(frames, dissection{
		"bth.destqp": "0xffffff", "icmpv6.type": "135", "icmpv6.checksum.status": "1", "icmpv6.opt.type": "1*",
		"icmpv6.opt.linkaddr": "0000" + link, "icmpv6.nd.ns.target_address": asked.ip6,
	})
	m.sent(frames, dissection{
		"icmpv6.type": "136", "icmpv6.checksum.status": "1", "icmpv6.opt.type": "2*", "icmpv6.opt.linkaddr": "0000" + link,
		"icmpv6.nd.na.target_address": m.ip6, "icmpv6.nd.na.flag.s": "1",
	})
}

// onTheWire follows a native node through its meeting with Linux, a crash and an orderly end.
func (l linkLab) onTheWire(t *testing.T, ours, other, linux *member) {
	capture := l.Switch.Capture()
	driver := linux.becomeLinux(lab.Connected)
	linuxQPN := strings.ReplaceAll(linux.ReadFile("/sys/class/net/ib0/address"), ":", "")[2:8]
	joinAll("--cm native --srq on --workers 1", ours)
	qpn := ours.daemon.Status().QPN
	reachEachOther(ours, linux)

	ours.WriteFile("/proc/sys/net/ipv6/conf/ipoib0/forwarding", "1")
	lab.Eventually(t, afterPeerReturns, func() error {
		out := linux.Run("ip neigh flush dev ib0; ping -c1 -W2 %s; ping -c1 -W2 %s; ip neigh show %[2]s", ours.ip, ours.ip6)
		if !strings.Contains(out, "router") {
			return fmt.Errorf("we are no router in the table of Linux: %s", out)
		}
		return nil
	})

	joinAll("--cm rdmacm", other)
	otherQPN := other.daemon.Status().QPN
	reachEachOther(other, ours)
	linux.Reach(other.ip, afterPeerReturns)
	linux.Reach(other.ip6, afterPeerReturns)
	other.daemon.Stop()

	ours.daemon.Kill()
	ours.daemon = ours.daemon.Again()
	ours.awaitOpen()
	answers := linux.CMCounter("rx_msgs", "drep")
	driver.Down()
	lab.Eventually(t, afterPeerReturns, func() error {
		return atLeast("DREPs at Linux", uint64(linux.CMCounter("rx_msgs", "drep")-answers), 1)
	})
	driver.Up()
	reachEachOther(ours, linux)
	ours.daemon.Stop()

	frames := dissect(t, capture.Stop(t))
	ours.expectResolution(frames, linux, 0x80, qpn)
	other.expectResolution(frames, ours, 0, otherQPN)

	private := fmt.Sprintf("00%06x0000fff4*", qpn)
	req := ours.sent(frames, dissection{
		"req.serviceid": "0x1000000000" + linuxQPN, "req.transpsvctype": "0x00", "req.remoteresptout": "0x14",
		"req.maxcmretr": "0x0f", "req.srq": "0x01", "req.pkey": "0xffff", "req.private": private,
		"req.prim_localgid": ours.LinkLocal().String(), "req.prim_remotegid": linux.LinkLocal().String(),
	})
	rep := linux.sent(frames, dissection{"rep.remotecommid": req["req"]})
	ours.sent(frames, dissection{"rtu.localcommid": req["req"], "rtu.remotecommid": rep["rep"]})

	theirs := linux.sent(frames, dissection{"req.serviceid": fmt.Sprintf("0x1000000000%06x", qpn)})
	ours.sent(frames, dissection{"rep.remotecommid": theirs["req"], "rep.srq": "0x01", "rep.rnrretrcount": "0x06", "rep.private": private})

	// Linux closes the connection that the killed daemon had opened, and its successor answers.
	dreq := linux.sent(frames, dissection{"dreq.localcommid": rep["rep"], "dreq.remotecommid": req["req"]})
	drep := ours.sent(frames, dissection{"drsp.localcommid": req["req"], "drsp.remotecommid": rep["rep"]})
	const lowHalf = len("0x00000000")
	if asked, got := dreq["mad.transactionid"], drep["mad.transactionid"]; asked[lowHalf:] != got[lowHalf:] {
		t.Errorf("the DREQ has transaction ID %s and the DREP %s", asked, got)
	}

	last := ours.sent(frames, dissection{"dreq.localcommid": "*"})
	linux.sent(frames, dissection{"drsp.remotecommid": last["dreq.localcommid"]})
}
