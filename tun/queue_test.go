package tun

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testing/hosttest"
)

func sendUDP(t *testing.T, to, text string) *net.UDPConn {
	t.Helper()
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(to)))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = conn.Write([]byte(text))
	must(t, err)
	return conn
}

// nextPacket returns the next IPv4 packet of a protocol on any queue, with its header.
func nextPacket(t *testing.T, d *Device, protocol byte) (packet []byte) {
	t.Helper()
	buffer := make([]byte, HeaderSize+65535)
	hosttest.Eventually(t, "a packet arrives", func() bool {
		for _, q := range d.Queues() {
			if n, err := q.Read(buffer); err == nil && buffer[HeaderSize] == 0x45 && buffer[HeaderSize+9] == protocol {
				packet = buffer[:n]
				return true
			}
		}
		return false
	})
	return packet
}

// reverse turns a UDP packet into its own answer. Swapping leaves both checksums right.
func reverse(packet []byte) []byte {
	answer := bytes.Clone(packet)
	from, to := packet[HeaderSize:], answer[HeaderSize:]
	copy(to[12:16], from[16:20])
	copy(to[16:20], from[12:16])
	copy(to[20:22], from[22:24])
	copy(to[22:24], from[20:22])
	return answer
}

func TestPacketsGoBothWays(t *testing.T) {
	for _, offload := range []bool{false, true} {
		t.Run(fmt.Sprint("offload ", offload), func(t *testing.T) {
			d := running(t, 3, offload)
			text := string(bytes.Repeat([]byte("x"), 60000))
			conn := sendUDP(t, "203.0.113.5:9", text)
			packet := nextPacket(t, d, unix.IPPROTO_UDP)
			unfinished := packet[0]&unix.VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 && binary.LittleEndian.Uint16(packet[6:]) == 20
			if len(packet) != HeaderSize+28+len(text) || unfinished != offload {
				t.Fatalf("read %d bytes with header % x", len(packet), packet[:HeaderSize])
			}
			must(t, conn.SetReadDeadline(time.Now().Add(20*time.Second)))
			for _, q := range d.Queues() {
				_, err := q.Write(reverse(packet))
				must(t, err)
				answer := make([]byte, 65535)
				n, err := conn.Read(answer)
				if err != nil || string(answer[:n]) != text {
					t.Fatalf("the socket got %d bytes: %v", n, err)
				}
			}
		})
	}
}

func TestUDPSegmentsGoBothWays(t *testing.T) {
	const size, datagrams = 100, 3
	for _, asked := range []bool{false, true} {
		t.Run(fmt.Sprint("offload ", asked), func(t *testing.T) {
			d := open(t, Config{Name: testName, Queues: 1, Offload: true, UDPOffload: asked})
			must(t, errors.Join(d.SetCarrier(true), d.Apply(usual())))
			q, conn := d.Queues()[0], sendUDP(t, "203.0.113.5:9", "hello")
			nextPacket(t, d, unix.IPPROTO_UDP)
			raw, err := conn.SyscallConn()
			must(t, err)
			must(t, raw.Control(func(fd uintptr) { must(t, unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, size)) }))
			_, err = conn.Write(make([]byte, datagrams*size))
			must(t, err)

			packet, carried := nextPacket(t, d, unix.IPPROTO_UDP), 1
			if q.UDPOffload() { // which depends on the kernel
				carried = datagrams
			}
			if q.UDPOffload() && !asked || len(packet) != HeaderSize+28+carried*size {
				t.Fatalf("UDPOffload is %t; read %d bytes with header % x", q.UDPOffload(), len(packet), packet[:HeaderSize])
			}
			_, err = q.Write(reverse(packet))
			must(t, errors.Join(err, conn.SetReadDeadline(time.Now().Add(20*time.Second))))
			for range carried {
				if n, err := conn.Read(make([]byte, datagrams*size)); err != nil || n != size {
					t.Fatalf("the socket got %d bytes: %v", n, err)
				}
			}
		})
	}
}

func TestRegisterIsStillAccepted(t *testing.T) {
	d := running(t, 1, false)
	release, err := d.Queues()[0].Register(make([]byte, 1))
	must(t, err)
	sendUDP(t, "198.51.100.2:9", "hello")
	if packet := nextPacket(t, d, unix.IPPROTO_UDP); !bytes.HasSuffix(packet, []byte("hello")) {
		t.Errorf("read % x", packet)
	}
	must(t, release())
}

func TestQueueDoesNotAllocate(t *testing.T) {
	d := running(t, 1, false)
	sendUDP(t, "198.51.100.2:9", "hello")
	q, answer, buffer := d.Queues()[0], reverse(nextPacket(t, d, unix.IPPROTO_UDP)), make([]byte, 2048)
	var readErr, writeErr error
	allocations := testing.AllocsPerRun(100, func() {
		_, writeErr = q.Write(answer)
		for readErr = nil; readErr == nil; {
			_, readErr = q.Read(buffer)
		}
	})
	if allocations != 0 || writeErr != nil || !errors.Is(readErr, unix.EAGAIN) {
		t.Errorf("%v allocations; Write gave %v and Read %v", allocations, writeErr, readErr)
	}
}

func TestQueuesAreUnknownToTheRuntimePoller(t *testing.T) {
	d := running(t, 2, false)
	var clone unix.Stat_t
	must(t, unix.Fstat(d.Queues()[0].FD(), &clone))
	registration := fmt.Sprintf(" ino:%x sdev:", clone.Ino) // how an epoll instance lists a member
	paths, err := filepath.Glob("/proc/self/fdinfo/*")
	must(t, err)
	pollers := 0
	for _, path := range paths {
		if info, _ := os.ReadFile(path); bytes.Contains(info, []byte("tfd:")) {
			pollers++
			if bytes.Contains(info, []byte(registration)) {
				t.Errorf("a queue is registered:\n%s", info)
			}
		}
	}
	if pollers == 0 {
		t.Error("the runtime's poller was not found")
	}
}
