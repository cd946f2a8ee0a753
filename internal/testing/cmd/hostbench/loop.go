package main

import (
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"ipoibd/datapath"
	"ipoibd/internal/packet"
)

const ipHeaderLen = 20

// traffic is one packet, which an endlessQueue repeats.
type traffic struct {
	protocol                          uint8
	headerLen, checksumAt, payloadLen int
}

func bulkTCP() traffic { return traffic{unix.IPPROTO_TCP, 20, 16, *mtu - ipHeaderLen - 20} }

func smallUDP() traffic { return traffic{unix.IPPROTO_UDP, 8, 6, 64} }

// frame returns the packet as a host with offloads hands it over.
func (t traffic) frame(port uint16) []byte {
	frame := make([]byte, packet.OffloadLen+ipHeaderLen+t.headerLen+t.payloadLen)
	packet.Offload{Flags: packet.FlagPartial, ChecksumStart: ipHeaderLen, ChecksumOffset: uint16(t.checksumAt)}.Put(frame)
	ip, be := frame[packet.OffloadLen:], binary.BigEndian
	const version4, dontFragment, hops, ack = 0x45, 0x40, 64, 0x10
	ip[0], ip[6], ip[8], ip[9] = version4, dontFragment, hops, t.protocol
	be.PutUint16(ip[2:], uint16(len(ip)))
	copy(ip[12:], addresses[0].AsSlice())
	copy(ip[16:], addresses[1].AsSlice())
	be.PutUint16(ip[10:], packet.Checksum(ip[:ipHeaderLen], 0))

	transport := ip[ipHeaderLen:]
	be.PutUint16(transport, port)
	be.PutUint16(transport[2:], port)
	if t.protocol == unix.IPPROTO_UDP {
		be.PutUint16(transport[4:], uint16(len(transport)))
	} else {
		transport[12], transport[13] = byte(t.headerLen/4<<4), ack
	}
	be.PutUint16(transport[t.checksumAt:], ^packet.Checksum(nil, packet.PseudoHeader(addresses[0], addresses[1], t.protocol, len(transport))))
	return frame
}

// endlessQueue is an interface in memory that always has a packet, and copies as TUN does.
// It shares nothing with another.
type endlessQueue struct {
	fd          int // always readable
	frame, sink []byte
	overhead    int
	delivered   atomic.Int64 // bytes of payload
	_           cpu.CacheLinePad
}

func (q *endlessQueue) FD() int                       { return q.fd }
func (q *endlessQueue) UDPOffload() bool              { return true }
func (q *endlessQueue) Read(into []byte) (int, error) { return copy(into, q.frame), nil }

func (q *endlessQueue) Write(frame []byte) (int, error) {
	q.delivered.Add(int64(copy(q.sink, frame) - q.overhead))
	return len(frame), nil
}

// startLoop starts one node whose workers each send to themselves, as fast as they can. Each has
// one thread, so two of them need only two cores.
func startLoop(workers int, t traffic) (queues []*endlessQueue, stop func() error, err error) {
	fd, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, nil, os.NewSyscallError("eventfd", err)
	}
	var cfg datapath.Config
	for i := range workers {
		const firstPort = 49152
		frame := t.frame(firstPort + uint16(i))
		q := &endlessQueue{fd: fd, frame: frame, sink: make([]byte, packet.OffloadLen+1<<16), overhead: len(frame) - t.payloadLen}
		queues, cfg.Queues = append(queues, q), append(cfg.Queues, q)
	}
	n, err := newNode(cfg, addresses[1])
	if err != nil {
		return nil, nil, errors.Join(err, unix.Close(fd))
	}
	stop = func() error { return errors.Join(closeNodes(n), unix.Close(fd)) }
	for worker := range workers {
		if err := n.connect(n, worker); err != nil {
			return nil, nil, errors.Join(err, stop())
		}
	}
	n.path.Start()
	return queues, stop, nil
}

// looped returns how to sample such a node.
func looped(workers int, t traffic) func() (reading, error) {
	return func() (reading, error) {
		queues, stop, err := startLoop(workers, t)
		if err != nil {
			return reading{}, err
		}
		r, err := measure(func(d time.Duration) (bytes int, _ error) {
			for _, q := range queues {
				q.delivered.Store(0)
			}
			time.Sleep(d)
			for _, q := range queues {
				bytes += int(q.delivered.Load())
			}
			return bytes, nil
		})
		return r, errors.Join(err, stop())
	}
}
