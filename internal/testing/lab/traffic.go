package lab

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"time"

	"ipoibd/internal/testing/lab/agent"
)

// transferTimeout bounds a TCP transfer.
const transferTimeout = 3 * time.Minute

// Tally is what one end of some traffic has counted.
type Tally = agent.Tally

// Traffic is one end of a stream or of some flows, run by a guest's agent. It stops when its test ends.
type Traffic struct {
	Port uint16 // of a receiver

	guest *Guest
	vm    *vm
	id    agent.ID
}

func (g *Guest) begin(job agent.Job) *Traffic {
	g.t.Helper()
	job.Netns = g.netns
	tr := &Traffic{guest: g, vm: g.vm.Load()}
	var started agent.Started
	g.must(tr.vm.call("Begin", job, &started, 0))
	tr.id, tr.Port = started.ID, started.Port
	g.t.Cleanup(func() { _ = tr.vm.call("Poll", agent.Poll{ID: tr.id, Stop: true, Abort: true}, new(Tally), 0) }) // the guest may be off
	return tr
}

func (tr *Traffic) poll(timeout time.Duration, stop bool) Tally {
	tr.guest.t.Helper()
	var tally Tally
	tr.guest.must(tr.vm.call("Poll", agent.Poll{ID: tr.id, Timeout: timeout, Stop: stop}, &tally, timeout))
	return tally
}

// Wait returns the tally once the traffic is done, or as it stands at the timeout, which may be zero.
func (tr *Traffic) Wait(timeout time.Duration) Tally {
	tr.guest.t.Helper()
	return tr.poll(timeout, false)
}

// Stop ends the traffic and returns its tally.
func (tr *Traffic) Stop() Tally {
	tr.guest.t.Helper()
	return tr.poll(CommandTimeout, true)
}

func (g *Guest) parse(addresses ...string) []netip.Addr {
	g.t.Helper()
	parsed := make([]netip.Addr, len(addresses))
	for i, text := range addresses {
		if text != "" {
			var err error
			parsed[i], err = netip.ParseAddr(text)
			g.must(err)
		}
	}
	return parsed
}

// Reaches pings an address every 100 ms until it answers or the time is up. It returns how long that took.
func (g *Guest) Reaches(address string, within time.Duration) (time.Duration, bool) {
	g.t.Helper()
	echo := g.begin(agent.Job{Kind: agent.Echo, To: g.parse(address), Interval: 100 * time.Millisecond})
	tally := echo.Wait(within)
	if !tally.Done {
		echo.Stop()
		return within, false
	}
	return tally.Elapsed, tally.Packets > 0
}

// Reach is Reaches, and fails the test if no answer comes.
func (g *Guest) Reach(address string, within time.Duration) time.Duration {
	g.t.Helper()
	took, ok := g.Reaches(address, within)
	if !ok {
		g.t.Fatalf("%v: no answer from %s within %v", g, address, within)
	}
	return took
}

// Stream is a TCP stream of random bytes, hashed at both ends.
type Stream struct {
	Sender, Receiver *Traffic

	bytes int64
}

// StartStream starts sending bytes to an address of another guest. With zero it sends until Finish.
func (g *Guest) StartStream(to *Guest, address string, bytes int64) *Stream {
	g.t.Helper()
	receiver := to.begin(agent.Job{Kind: agent.ReceiveTCP})
	sender := g.begin(agent.Job{Kind: agent.SendTCP, To: g.parse(address), Port: receiver.Port, Bytes: bytes})
	return &Stream{Sender: sender, Receiver: receiver, bytes: bytes}
}

// Received returns how many bytes have arrived so far.
func (s *Stream) Received() int64 {
	s.Receiver.guest.t.Helper()
	return s.Receiver.Wait(0).Bytes
}

// Finish waits for the stream to end, fails the test unless both ends have the same SHA-256, and returns its length.
func (s *Stream) Finish() int64 {
	g := s.Sender.guest
	g.t.Helper()
	sent := s.Sender.poll(transferTimeout, s.bytes == 0)
	if !sent.Done || sent.Error != "" || sent.Bytes == 0 {
		g.t.Fatalf("%v: the TCP stream failed: sent %+v, received %+v", g, sent, s.Receiver.Wait(0))
	}
	if got := s.Receiver.Wait(transferTimeout); !got.Done || got.Error != "" || got.SHA256 != sent.SHA256 {
		g.t.Fatalf("%v: the TCP stream did not arrive whole: sent %+v, received %+v", g, sent, got)
	}
	return sent.Bytes
}

// Transfer sends bytes over TCP to an address of another guest, and fails the test unless they arrive intact.
func (g *Guest) Transfer(to *Guest, address string, bytes int64) {
	g.t.Helper()
	g.StartStream(to, address, bytes).Finish()
}

// UDP describes flows of numbered, checksummed datagrams, for both their ends.
type UDP struct {
	To        string // a unicast, broadcast or multicast address; a receiver joins a group
	Port      uint16 // 5001
	From      string // the source address, if it matters
	Interface string // needed for a group, for 255.255.255.255 and for a link-local address
	Packets   int    // in all; each end is done after so many, or with zero runs until stopped
	Size      int    // of the payload; at least 8
	Flows     int    // source ports, used in turn; 1
	Burst     int    // packets between pauses; 1
	Segments  int    // packets in each send, by UDP_SEGMENT; 1. It divides Packets and Burst
	Interval  time.Duration
	Answer    bool // the receiver sends each datagram back, which makes the flows two-way
}

func (g *Guest) udpJob(kind agent.Kind, u UDP) agent.Job {
	g.t.Helper()
	return agent.Job{
		Kind: kind, To: g.parse(u.To), Port: cmp.Or(u.Port, 5001), From: g.parse(u.From)[0], Interface: u.Interface,
		Packets: u.Packets, Size: u.Size, Flows: u.Flows, Burst: u.Burst, Segments: u.Segments, Interval: u.Interval, Answer: u.Answer,
	}
}

// ReceiveUDP starts counting the datagrams that arrive, and those among them that are damaged or out of order.
func (g *Guest) ReceiveUDP(u UDP) *Traffic {
	g.t.Helper()
	return g.begin(g.udpJob(agent.ReceiveUDP, u))
}

// SendUDP starts sending.
func (g *Guest) SendUDP(u UDP) *Traffic {
	g.t.Helper()
	return g.begin(g.udpJob(agent.SendUDP, u))
}

// Flood sends datagrams of one size to each address in turn, until stopped. It pauses after each round,
// because an unbroken flood leaves an emulated CPU no time for anything else.
func (g *Guest) Flood(size int, pause time.Duration, addresses ...string) *Traffic {
	g.t.Helper()
	const discard = 9
	return g.begin(agent.Job{
		Kind: agent.SendUDP, To: g.parse(addresses...), Port: discard, Size: size, Burst: len(addresses), Interval: pause,
	})
}

// AwaitListener waits until some process listens on a TCP port in the guest's first namespace.
func (g *Guest) AwaitListener(port uint16) {
	g.t.Helper()
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	Eventually(g.t, CommandTimeout, func() error {
		if !listening.MatchString(g.ReadFile("/proc/net/tcp6")) && !listening.MatchString(g.ReadFile("/proc/net/tcp")) {
			return fmt.Errorf("%v: nothing listens on port %d", g, port)
		}
		return nil
	})
}
