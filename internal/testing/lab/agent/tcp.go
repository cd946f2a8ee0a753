package agent

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
)

const chunkSize = 256 << 10

func (j *job) sendTCP() error {
	var dialer net.Dialer
	if j.From.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(j.From, 0))
	}
	conn, err := dialer.DialContext(j.ctx, "tcp", j.destination(0).String())
	if err != nil {
		return err
	}
	j.own(conn)
	sum := sha256.New()
	defer j.count(func(t *Tally) { t.SHA256 = hex.EncodeToString(sum.Sum(nil)) })

	random := rand.NewPCG(rand.Uint64(), 0)
	chunk := make([]byte, chunkSize)
	for sent := int64(0); j.Bytes == 0 || sent < j.Bytes; {
		for i := 0; i < len(chunk); i += 8 {
			binary.LittleEndian.PutUint64(chunk[i:], random.Uint64())
		}
		size := int64(len(chunk))
		if j.Bytes > 0 {
			size = min(size, j.Bytes-sent)
		}
		n, err := conn.Write(chunk[:size])
		sum.Write(chunk[:n])
		sent += int64(n)
		j.count(func(t *Tally) { t.Bytes = sent })
		if err != nil {
			return err
		}
		j.pause(j.Interval)
	}
	return nil
}

func (j *job) listenTCP() (func() error, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(j.Port)})
	if err != nil {
		return nil, err
	}
	j.own(listener)
	j.Port = netip.MustParseAddrPort(listener.Addr().String()).Port()
	return func() error {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		j.own(conn)
		sum := sha256.New()
		defer j.count(func(t *Tally) { t.SHA256 = hex.EncodeToString(sum.Sum(nil)) })
		chunk := make([]byte, chunkSize)
		for {
			n, err := conn.Read(chunk)
			sum.Write(chunk[:n])
			j.count(func(t *Tally) { t.Bytes += int64(n) })
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	}, nil
}
