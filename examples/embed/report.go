package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"

	"ipoibd/cm"
	"ipoibd/metrics"
)

// report is a node's metrics.Source. Scrapes come on other goroutines, which must not
// call the Manager, so the control goroutine publishes a copy of its state.
type report struct {
	stats metrics.Stats

	mu     sync.Mutex
	status metrics.Status
}

var _ metrics.Source = (*report)(nil)

func (r *report) publish(conns *cm.Manager, peerName string) {
	peer := conns.Peer(thePeer)
	status := metrics.Status{Healthy: peer.State != cm.PeerDown}
	status.Connections = conns.Connections()
	status.Peers = []metrics.Peer{{
		Name: peerName, State: peer.State, MTU: peer.Terms.MTU, Outbound: peer.Outbound, Inbound: peer.Inbound,
	}}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.status = status
}

func (r *report) Snapshot(_ context.Context, withPeers bool) (metrics.Status, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	status := r.status
	if !withPeers {
		status.Peers = nil
	}
	return status, nil
}

func (r *report) Stats() *metrics.Stats    { return &r.stats }
func (r *report) PerPeer() bool            { return true }
func (r *report) Reloads() metrics.Reloads { return metrics.Reloads{} }
func (r *report) Alive() error             { return nil }

// scrape serves a source on the loopback interface for long enough to read it once.
func scrape(source metrics.Source) (page []byte, err error) {
	server, err := metrics.Listen("127.0.0.1:0", source)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	client := http.Client{Timeout: patience}
	response, err := client.Get("http://" + server.Addr().String() + "/metrics")
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}
