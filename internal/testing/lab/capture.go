package lab

import (
	"encoding/binary"
	"os"
	"slices"
	"time"
)

// captureLimit bounds a capture; later frames are left out.
const captureLimit = 256 << 20

// Capture records the frames that the switch forwards, in pcap format.
type Capture struct {
	s    *Switch
	data []byte // under Switch.mu
}

// Capture starts a capture.
func (s *Switch) Capture() *Capture {
	const magic, version, snapLength, ethernet = 0xa1b2c3d4, 4<<16 | 2, 1 << 18, 1
	c := &Capture{s: s}
	c.append(magic, version, 0, 0, snapLength, ethernet)
	s.locked(func() { s.captures = append(s.captures, c) })
	return c
}

func (c *Capture) append(fields ...uint32) {
	for _, field := range fields {
		c.data = binary.LittleEndian.AppendUint32(c.data, field)
	}
}

func (c *Capture) record(frame []byte) {
	if len(c.data) < captureLimit {
		now := time.Now()
		c.append(uint32(now.Unix()), uint32(now.Nanosecond()/1000), uint32(len(frame)), uint32(len(frame)))
		c.data = append(c.data, frame...)
	}
}

// Stop ends the capture and returns the path of a pcap file, which lasts until the test ends.
func (c *Capture) Stop(t TB) string {
	t.Helper()
	c.s.locked(func() { c.s.captures = slices.DeleteFunc(c.s.captures, func(o *Capture) bool { return o == c }) })
	file, err := os.CreateTemp("", "ipoibd-lab-*.pcap")
	check(t, err)
	t.Cleanup(func() { _ = os.Remove(file.Name()) })
	_, err = file.Write(c.data)
	check(t, err)
	check(t, file.Close())
	return file.Name()
}
