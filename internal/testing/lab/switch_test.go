package lab

import (
	"encoding/binary"
	"io"
	"os"
	"testing"
	"time"
)

const everyone = 0

// station stands where QEMU would, on a port of the switch.
type station struct {
	*Guest
	wire *os.File
}

func stations(t *testing.T) (s *Switch, a, b, c station) {
	s = newSwitch()
	t.Cleanup(s.close)
	plug := func(n int) station {
		wire, err := s.plug(n)
		check(t, err)
		t.Cleanup(func() { _ = wire.Close() })
		check(t, wire.SetDeadline(time.Now().Add(time.Minute)))
		s.enable(n)
		return station{&Guest{t: t, machine: &machine{N: n}}, wire}
	}
	return s, plug(1), plug(2), plug(3)
}

func (st station) send(to int, sequence uint32) {
	record := make([]byte, 4+1000)
	binary.BigEndian.PutUint32(record, 1000)
	if to != everyone {
		copy(record[4:], []byte{0x52, 0x54, 0, 0, 0, byte(to)})
	}
	binary.BigEndian.PutUint32(record[4+ethernetSize:], sequence)
	if _, err := st.wire.Write(record); err != nil {
		st.t.Errorf("%v: %v", st, err)
	}
}

func (st station) receive() (sequence uint32) {
	st.t.Helper()
	record := make([]byte, 4+1000)
	_, err := io.ReadFull(st.wire, record)
	st.must(err)
	return binary.BigEndian.Uint32(record[4+ethernetSize:])
}

func (st station) expect(want uint32) {
	st.t.Helper()
	if got := st.receive(); got != want {
		st.t.Fatalf("%v received frame %d, want %d", st, got, want)
	}
}

func TestSwitchLosesNothingUnderLoad(t *testing.T) {
	_, a, b, c := stations(t)
	const frames = 5 * portQueue
	go func() {
		for i := range uint32(frames) {
			a.send(b.N, i)
		}
		a.send(everyone, frames)
	}()
	for i := range uint32(frames + 1) {
		b.expect(i)
	}
	c.expect(frames)
}

func TestSwitchOutlastsDeafGuest(t *testing.T) {
	_, a, b, c := stations(t)
	for i := range uint32(3 * portQueue) {
		a.send(b.N, i)
	}
	a.send(c.N, 7)
	c.expect(7)
}

func TestSwitchCutsAndHeals(t *testing.T) {
	s, a, b, c := stations(t)
	s.Cut(b.Guest)
	a.send(b.N, 1)
	a.send(everyone, 2)
	c.expect(2)
	s.Heal(b.Guest)
	a.send(b.N, 3)
	b.expect(3)
}

func TestSwitchLosesItsShare(t *testing.T) {
	s, a, b, _ := stations(t)
	const frames = 1000
	s.SetLoss(0.1)
	seen := 0
	s.SetFilter(func(Frame) bool { seen++; return true })
	for i := range uint32(frames) {
		a.send(b.N, i)
	}
	Eventually(t, time.Minute, func() (err error) {
		s.locked(func() {
			if seen+s.dropped < frames {
				err = io.ErrUnexpectedEOF
			}
		})
		return err
	})
	lost := s.Dropped()
	if lost < 70 || lost > 130 {
		t.Errorf("lost %d of %d frames, want about a tenth", lost, frames)
	}
	s.SetLoss(0)
	a.send(b.N, frames)
	for range frames - lost {
		b.receive()
	}
	b.expect(frames)
}
