package main

import (
	"testing"
	"time"
)

func TestLoopedWorkersAllDeliver(t *testing.T) {
	for _, traffic := range []traffic{bulkTCP(), smallUDP()} {
		queues, stop, err := startLoop(2, traffic)
		if err != nil {
			t.Fatal(err)
		}
		giveUp := time.Now().Add(20 * time.Second)
		for i, q := range queues {
			for q.delivered.Load() == 0 && time.Now().Before(giveUp) {
				time.Sleep(time.Millisecond)
			}
			if n := int(q.delivered.Load()); n == 0 || n%traffic.payloadLen != 0 {
				t.Errorf("worker %d delivered %d bytes in payloads of %d", i, n, traffic.payloadLen)
			}
		}
		if err := stop(); err != nil {
			t.Error(err)
		}
	}
}
