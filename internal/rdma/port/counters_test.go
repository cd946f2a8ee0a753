package port

import (
	"maps"
	"testing"
	"testing/fstest"
)

func TestNotReadyReadsWhatTheDriverCounts(t *testing.T) {
	root := fstest.MapFS{
		"sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err":        {Data: []byte("3\n")},
		"sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err":        {Data: []byte("0\n")},
		"sys/class/infiniband/mlx5_0/ports/1/hw_counters/out_of_buffer":     {Data: []byte("7\n")},
		"sys/class/infiniband/mlx5_0/ports/1/hw_counters/rnr_nak_retry_err": {Data: []byte("N/A\n")},
	}
	for device, want := range map[string]map[string]uint64{"rxe0": {"rx": 3, "tx": 0}, "mlx5_0": {"rx": 7}, "irdma0": {}} {
		if got := NotReady(root, device, 1); !maps.Equal(got, want) {
			t.Errorf("%s: %v, want %v", device, got, want)
		}
	}
}
