apiVersion: v1
kind: Service
metadata:
  name: pipeflow
spec:
  selector:
    app: pipeflow
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Only callers' paths are listed, so that /metrics stays inside. Add any routes of your own.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: pipeflow
spec:
  tls:
    - hosts: [agent.example.com]
      secretName: pipeflow-tls
  rules:
    - host: agent.example.com
      http:
        paths:
          - path: /
            pathType: Exact
            backend: &pipeflow
              service: {name: pipeflow, port: {name: http}}
          - {path: /page, pathType: Prefix, backend: *pipeflow}
          - {path: /start, pathType: Exact, backend: *pipeflow}
          - {path: /webrtc, pathType: Prefix, backend: *pipeflow}
          - {path: /ws, pathType: Exact, backend: *pipeflow}
          - {path: /twilio, pathType: Prefix, backend: *pipeflow}
