// Lookup prints a listener's segments, as an ad server would ask for them. Building it needs buf.
//
//	go generate
//	go run . 127.0.0.1:50051 12345 gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20
//
// It reads SEGMENTD_TOKEN, and SEGMENTD_DEADLINE_MS (default 100).
package main

//go:generate buf generate
//go:generate cp ../../deploy/grpc-service-config.json segments/

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"segmentd.example/lookup/segments"
)

func main() {
	if len(os.Args) < 4 {
		log.Fatal("usage: lookup TARGET ACCOUNT ID...")
	}
	deadline, err := time.ParseDuration(cmp.Or(os.Getenv("SEGMENTD_DEADLINE_MS"), "100") + "ms")
	if err != nil {
		log.Fatalf("SEGMENTD_DEADLINE_MS: %v", err)
	}
	client, err := segments.Connect(os.Args[1], os.Args[2], os.Getenv("SEGMENTD_TOKEN"), deadline)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	found, err := client.Lookup(context.Background(), os.Args[3:])
	if err != nil {
		// Nothing is known of the listener, so no campaign that names a segment may run, even to exclude it.
		log.Printf("serving an untargeted ad: %v", err)
		return
	}
	for _, segment := range found {
		fmt.Println(segment)
	}
}
