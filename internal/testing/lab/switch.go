package lab

import (
	"bufio"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"ipoibd/internal/testing/lab/ibswitch"
)

const (
	portQueue = 1024 // frames waiting for one guest
	// A guest that takes no frame for this long has its link down, and must not hold up the others.
	stallTimeout = 2 * time.Second
	ethernetSize = 14
	bthSize      = 12
)

// Switch joins the guests. It loses frames only when told to, or towards a guest that has stopped receiving:
// under load it slows the sender instead. Its methods are safe for any goroutine.
//
// InfiniBand packets meet its loss, cuts, filter and captures too, on their way to a switch of their own.
type Switch struct {
	running    sync.WaitGroup
	infiniBand *ibswitch.Switch

	mu       sync.Mutex
	ports    map[int]*port
	cut      map[int]bool
	loss     float64
	random   *rand.Rand
	filter   func(Frame) bool
	captures []*Capture
	dropped  int
}

type port struct {
	conn    *os.File
	queue   chan []byte // frames behind their length, as QEMU wants them
	gone    chan struct{}
	enabled bool // under Switch.mu, as is stalled
	stalled bool
}

func newSwitch() *Switch {
	s := &Switch{ports: map[int]*port{}, cut: map[int]bool{}, random: rand.New(rand.NewPCG(1, 1))}
	s.infiniBand = ibswitch.New(cables{s})
	return s
}

// SetLoss drops this fraction of all frames, at random.
func (s *Switch) SetLoss(fraction float64) { s.locked(func() { s.loss = fraction }) }

// Cut drops every frame to and from a guest, whose carrier stays up.
func (s *Switch) Cut(g *Guest) { s.locked(func() { s.cut[g.N] = true }) }

// Heal undoes Cut.
func (s *Switch) Heal(g *Guest) { s.locked(func() { delete(s.cut, g.N) }) }

// SetFilter has pass judge every frame, one at a time; nil passes all. It must not call the switch.
func (s *Switch) SetFilter(pass func(Frame) bool) { s.locked(func() { s.filter = pass }) }

// CutInMessage cuts a guest off right after the next packet that it sends which begins
// an RC message of several packets. The channel closes then. It replaces the filter.
func (s *Switch) CutInMessage(g *Guest) <-chan struct{} {
	done := make(chan struct{})
	s.SetFilter(func(f Frame) bool {
		if bth, ok := f.BTH(); ok && f.From == g.N && bth.Opcode == SendFirst {
			s.cut[g.N], s.filter = true, nil
			close(done)
		}
		return true
	})
	return done
}

// Dropped counts the frames that loss, cuts and the filter have taken.
func (s *Switch) Dropped() (frames int) {
	s.locked(func() { frames = s.dropped })
	return frames
}

func (s *Switch) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// plug makes port n anew and returns the guest's end. It carries nothing to the guest before enable.
func (s *Switch) plug(n int) (*os.File, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	p := &port{conn: ours, queue: make(chan []byte, portQueue), gone: make(chan struct{})}
	s.locked(func() { s.ports[n] = p })
	s.running.Go(p.transmit)
	s.running.Go(func() { s.receive(n, p) })
	return theirs, nil
}

func (s *Switch) enable(n int) { s.locked(func() { s.ports[n].enabled = true }) }

func (s *Switch) close() {
	s.locked(func() {
		for _, p := range s.ports {
			_ = p.conn.Close()
		}
	})
	s.running.Wait()
}

func (s *Switch) receive(n int, p *port) {
	if n <= ibswitch.Ports {
		defer s.infiniBand.Unplug(ibswitch.Port(n))
	}
	defer close(p.gone)
	defer p.conn.Close()
	in := bufio.NewReaderSize(p.conn, 256<<10)
	var targets []*port
	for {
		length, err := in.Peek(4)
		if err != nil {
			return
		}
		record := make([]byte, 4+binary.BigEndian.Uint32(length))
		if _, err := io.ReadFull(in, record); err != nil {
			return
		}
		if len(record) < 4+ethernetSize {
			continue
		}
		f := Frame{From: n, Data: record[4:]}
		if s.toInfiniBand(f) {
			continue
		}
		targets = s.route(f, targets[:0])
		for _, target := range targets {
			s.enqueue(target, record)
		}
	}
}

// route appends the ports that a frame should leave by.
func (s *Switch) route(f Frame, targets []*port) []*port {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.admit(f) {
		return targets
	}
	to := f.To()
	for n, p := range s.ports {
		if n != f.From && (to == 0 || to == n) && !s.cut[n] && p.receiving() {
			targets = append(targets, p)
		}
	}
	return targets
}

// admit drops a frame or captures it. The caller holds mu.
func (s *Switch) admit(f Frame) bool {
	if s.cut[f.From] || s.cut[f.To()] || s.loss > 0 && s.random.Float64() < s.loss || s.filter != nil && !s.filter(f) {
		s.dropped++
		return false
	}
	for _, c := range s.captures {
		c.record(f.Data)
	}
	return true
}

// receiving reports whether frames should be queued for the port. The caller holds Switch.mu.
func (p *port) receiving() bool {
	p.stalled = p.stalled && len(p.queue) == cap(p.queue)
	return p.enabled && !p.stalled
}

func (s *Switch) enqueue(p *port, record []byte) {
	select {
	case p.queue <- record:
		return
	default:
	}
	select {
	case p.queue <- record:
	case <-p.gone:
	case <-time.After(stallTimeout):
		s.locked(func() { p.stalled = true })
	}
}

func (p *port) transmit() {
	out := bufio.NewWriterSize(p.conn, 64<<10)
	for {
		select {
		case <-p.gone:
			return
		case record := <-p.queue:
			_, _ = out.Write(record) // a dead guest is noticed by receive
			if len(p.queue) == 0 {
				_ = out.Flush()
			}
		}
	}
}

// Frame is an Ethernet frame inside the switch.
type Frame struct {
	From int // the number of the guest that sent it
	Data []byte
}

// To returns the number of the guest that the frame is for, or zero if it goes to all.
func (f Frame) To() int {
	if mac := net.HardwareAddr(f.Data[:6]); string(mac[:5]) == "\x52\x54\x00\x00\x00" {
		return int(mac[5])
	}
	return 0
}

func (f Frame) etherType() uint16 { return binary.BigEndian.Uint16(f.Data[12:]) }

// Opcode is the operation of an InfiniBand packet.
type Opcode uint8

// The opcodes of IPoIB's traffic.
const (
	SendFirst    Opcode = 0x00
	SendMiddle   Opcode = 0x01
	SendLast     Opcode = 0x02
	SendOnly     Opcode = 0x04
	Acknowledge  Opcode = 0x11
	SendDatagram Opcode = 0x64
)

// BTH is InfiniBand's base transport header.
type BTH struct {
	Opcode  Opcode
	DestQPN uint32
	Payload []byte // all that follows it: for a datagram, the 8-byte DETH comes first
}

// BTH decodes the frame if it is RoCE v2 or InfiniBand.
func (f Frame) BTH() (BTH, bool) {
	if p, ok := f.InfiniBand(); ok {
		return decodeBTH(p.Transport()), true
	}
	const udp, rocePort, udpSize = 17, 4791, 8
	ip := f.Data[ethernetSize:]
	var offset int
	switch etherType := f.etherType(); {
	case etherType == 0x0800 && len(ip) >= 20 && ip[9] == udp:
		offset = int(ip[0]&0xf) * 4
	case etherType == 0x86dd && len(ip) >= 40 && ip[6] == udp:
		offset = 40
	default:
		return BTH{}, false
	}
	if len(ip) < offset+udpSize+bthSize || binary.BigEndian.Uint16(ip[offset+2:]) != rocePort {
		return BTH{}, false
	}
	return decodeBTH(ip[offset+udpSize:]), true
}

func decodeBTH(bth []byte) BTH {
	return BTH{Opcode: Opcode(bth[0]), DestQPN: binary.BigEndian.Uint32(bth[4:]) & 0xffffff, Payload: bth[bthSize:]}
}
